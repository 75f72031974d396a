#include "worker/plan/verifier.h"

namespace conclave::worker {

std::span<const int32_t> VerifiedTokens(const SequenceDraws& draws, const StepPlan& plan,
                                        const StepResult& result) {
  const auto drawn = std::span(result.sampled_tokens).subspan(draws.first, draws.count);
  for (int next = 1; next < draws.count; ++next) {
    const int32_t draft = plan.tokens[plan.sampled.rows[draws.first + next]];
    // A failed draw is left for the next step, so that the tokens before it reach the client.
    if (draft != drawn[next - 1] || drawn[next] == kernels::kNoToken) return drawn.first(next);
  }
  return drawn;
}

}  // namespace conclave::worker
