#include "worker/speculation/drafter.h"

#include <algorithm>

#include "kernels/slot_passes.h"
#include "worker/plan/verifier.h"
#include "worker/speculation/ngram.h"

namespace conclave::worker {

int DraftRoom(const control::Speculation& settings, const model::ModelBasics& model) {
  const bool caches_drafts =
      settings.method() == control::Speculation::METHOD_MTP && !model.has_dspark();
  return caches_drafts ? settings.depth() - 1 : 0;
}

int DraftDepth(const control::Speculation& settings, const model::ModelBasics& model,
               DraftBudget budget, std::span<const StepHeader> headers) {
  const auto sequences =
      static_cast<int>(std::ranges::max(headers, {}, &StepHeader::drafting).drafting);
  if (sequences == 0) return 0;
  if (model.has_dspark() && (sequences > kMostDsparkChains ||
                             sequences * model.dspark.block_rows > budget.max_step_tokens)) {
    return 0;
  }
  int worthwhile = budget.spare_rows / sequences;
  for (const control::Speculation::Tier& tier : settings.tiers()) {
    if (sequences >= tier.fewest_sequences()) worthwhile = tier.depth();
  }
  // An older sequence's drafts must not keep a newer one out of the step.
  return std::min({settings.depth(), worthwhile, budget.max_step_tokens / sequences - 1});
}

Drafts MakeDrafts(const control::Speculation& settings, int depth, const FinishedStep& step) {
  Drafts drafts(depth > 0 ? step.plan.sequences.size() : 0);
  for (size_t index = 0; index < drafts.size(); ++index) {
    const kernels::PlannedSequence& planned = step.plan.sequences[index];
    const Sequence* sequence = step.sequences[index];
    if (planned.chain == kernels::kNoIndex || sequence == nullptr) continue;
    if (settings.method() == control::Speculation::METHOD_MTP) {
      for (const PassResult& pass : step.passes.subspan(kernels::kFirstDraftPass)) {
        drafts[index].push_back(kernels::OrAnyToken(pass.sampled_tokens[planned.chain]));
      }
    } else {
      drafts[index] = LookUpNgram(sequence->tokens(),
                                  VerifiedTokens(planned, sequence->drafts, step.passes.front()),
                                  {settings.shortest_ngram(), settings.longest_ngram()}, depth);
    }
  }
  return drafts;
}

}  // namespace conclave::worker
