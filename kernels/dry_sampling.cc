#include "kernels/sampling_operations.h"

namespace conclave::kernels {
namespace {

// NOLINTBEGIN(readability-named-parameter)
class IdleSampling final : public SamplingOperations {
 public:
  void Sample(Rows, const SamplingRow*, const int32_t*, int32_t*) override {}
  void Score(Rows, const int32_t*, int, TokenScore*) override {}
  void BeginPass(const PlannedStep&, int, const int32_t*, const PassInputs&) override {}
  void EndPass(const PlannedStep&, int, const int32_t*, const PassInputs&) override {}
  void ZeroWords(void*, int) override {}
  void PatchWords(const WordPatch*, int, PatchRule, void*) override {}
};
// NOLINTEND(readability-named-parameter)

}  // namespace

SamplingOperations& DrySampling() {
  static IdleSampling operations;
  return operations;
}

}  // namespace conclave::kernels
