#include "worker/plan/verifier.h"

#include "base/status.h"
#include "kernels/slot_passes.h"

namespace conclave::worker {

std::span<const int32_t> VerifiedTokens(const kernels::PlannedSequence& sequence,
                                        std::span<const int32_t> drafts, const PassResult& result) {
  CONCLAVE_CHECK(std::ssize(drafts) >= sequence.draw_count - 1);
  const auto drawn = std::span(result.sampled_tokens).subspan(sequence.first_draw);
  return drawn.first(kernels::CountVerified(drafts.data(), drawn.data(), sequence.draw_count));
}

}  // namespace conclave::worker
