#include "worker/speculation/block_drafts.h"

#include <algorithm>
#include <span>
#include <vector>

#include "base/status.h"
#include "worker/plan/verifier.h"

namespace conclave::worker {
namespace {

// A sequence that is being drafted for.
struct Chain {
  size_t index = 0;             // among the step's sequences
  std::vector<int32_t> tokens;  // what follows the sequence's own: the verified, then the drafted
  int32_t row = 0;              // of the latest pass, which predicts what follows `tokens`
};

// A failed draw keeps its row, and any token will do for it.
int32_t OrAnyToken(int32_t drawn) { return drawn == kernels::kNoToken ? 0 : drawn; }

std::vector<Chain> BeginChains(const FinishedStep& step) {
  std::vector<Chain> chains;
  for (size_t index = 0; index < step.plan.draws.size(); ++index) {
    const SequenceDraws& draws = step.plan.draws[index];
    if (!draws.may_draft) continue;
    const std::span<const int32_t> verified = VerifiedTokens(draws, step.plan, step.result);
    chains.push_back({.index = index,
                      .tokens = {verified.begin(), verified.end()},
                      .row = step.plan.sampled.rows[draws.first + verified.size() - 1]});
    chains.back().tokens.front() = OrAnyToken(verified.front());
  }
  return chains;
}

// The rows of rejected drafts are computed too. Like the model's own, they are written over later.
StepPlan FirstPass(const FinishedStep& step) {
  StepPlan pass{.pass = Pass::kFirstDraft,
                .positions = step.plan.positions,
                .sequences = step.plan.sequences};
  for (size_t index = 0; index < step.plan.sequences.size(); ++index) {
    const kernels::SequenceRows& rows = step.plan.sequences[index];
    const SequenceDraws& draws = step.plan.draws[index];
    const std::span<const int32_t> known = step.sequences[index]->tokens();
    for (int row = 0; row < rows.row_count; ++row) {
      const size_t next = rows.first_position + row + 1;
      pass.tokens.push_back(
          next < known.size()
              ? known[next]
              : OrAnyToken(step.result.sampled_tokens[draws.first + next - known.size()]));
      pass.state_rows.push_back(rows.first_row + row);
    }
  }
  return pass;
}

StepPlan LaterPass(const FinishedStep& step, std::span<Chain> chains) {
  StepPlan pass{.pass = Pass::kLaterDraft};
  for (Chain& chain : chains) {
    const Sequence& sequence = *step.sequences[chain.index];
    const int wanted_index = sequence.length() + static_cast<int>(chain.tokens.size()) - 2;
    pass.state_rows.push_back(chain.row);
    chain.row = static_cast<int32_t>(pass.tokens.size());
    pass.tokens.push_back(chain.tokens.back());
    // A chain that outruns its sequence stays on the last position, which no real row ever has.
    const int cache_index = std::min(wanted_index, sequence.max_length() - 1);
    const kernels::SequenceRows& planned = step.plan.sequences[chain.index];
    pass.sequences.push_back({.first_row = chain.row,
                              .row_count = 1,
                              .first_position = cache_index,
                              .table_offset = planned.table_offset});
    // RoPE's positions count on from that of the sequence's last row.
    const int last = planned.row_count - 1;
    pass.positions.push_back(step.plan.positions[planned.first_row + last] + cache_index -
                             (planned.first_position + last));
  }
  return pass;
}

}  // namespace

absl::StatusOr<Drafts> DraftWithBlock(const FinishedStep& step, int depth, const PassRunner& run) {
  std::vector<Chain> chains = depth > 0 ? BeginChains(step) : std::vector<Chain>();
  Drafts drafts(step.plan.sequences.size());
  StepResult drawn;
  for (int done = 0; done < std::max(depth, 1); ++done) {
    StepPlan pass = done == 0 ? FirstPass(step) : LaterPass(step, chains);
    // A draft is drawn with the edits and the noise that the model will have there, so the two
    // agree at any temperature as far as their distributions do.
    for (const Chain& chain : chains) {
      pass.sampled.rows.push_back(chain.row);
      pass.sampling.push_back(step.sequences[chain.index]->NextDraw(chain.tokens, pass.edits));
    }
    RETURN_IF_ERROR(run(pass, drawn));
    for (size_t index = 0; index < chains.size(); ++index) {
      Chain& chain = chains[index];
      chain.tokens.push_back(OrAnyToken(drawn.sampled_tokens[index]));
      drafts[chain.index].push_back(chain.tokens.back());
    }
  }
  return drafts;
}

}  // namespace conclave::worker
