#include "kernels/sampling_operations.h"

namespace conclave::kernels {
namespace {

// NOLINTBEGIN(readability-named-parameter)
class IdleSampling final : public SamplingOperations {
 public:
  void Sample(Rows, const SamplingRow*, const LogitEdit*, int32_t*) override {}
  void Score(Rows, const int32_t*, int, TokenScore*) override {}
};
// NOLINTEND(readability-named-parameter)

}  // namespace

SamplingOperations& DrySampling() {
  static IdleSampling operations;
  return operations;
}

}  // namespace conclave::kernels
