#include "worker/speculation/drafter.h"

#include <algorithm>

#include "worker/plan/verifier.h"
#include "worker/speculation/ngram.h"

namespace conclave::worker {

int DraftRoom(const control::Speculation& settings) {
  return settings.method() == control::Speculation::METHOD_MTP ? settings.depth() - 1 : 0;
}

int DraftDepth(const control::Speculation& settings, DraftBudget budget,
               std::span<const StepHeader> headers) {
  const auto sequences =
      static_cast<int>(std::ranges::max(headers, {}, &StepHeader::drafting).drafting);
  if (sequences == 0) return 0;
  int worthwhile = budget.spare_rows / sequences;
  for (const control::Speculation::Tier& tier : settings.tiers()) {
    if (sequences >= tier.fewest_sequences()) worthwhile = tier.depth();
  }
  // An older sequence's drafts must not keep a newer one out of the step.
  return std::min({settings.depth(), worthwhile, budget.max_step_tokens / sequences - 1});
}

absl::StatusOr<Drafts> MakeDrafts(const control::Speculation& settings, int depth,
                                  const FinishedStep& step, const PassRunner& run) {
  if (settings.method() == control::Speculation::METHOD_MTP) {
    return DraftWithBlock(step, depth, run);
  }
  Drafts drafts(depth > 0 ? step.plan.draws.size() : 0);
  for (size_t index = 0; index < drafts.size(); ++index) {
    const SequenceDraws& draws = step.plan.draws[index];
    if (!draws.may_draft) continue;
    drafts[index] =
        LookUpNgram(step.sequences[index]->tokens(), VerifiedTokens(draws, step.plan, step.result),
                    {settings.shortest_ngram(), settings.longest_ngram()}, depth);
  }
  return drafts;
}

}  // namespace conclave::worker
