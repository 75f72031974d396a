#include "kernels/cuda/recurrent/recurrent_gpu.h"

#include "kernels/cuda/recurrent/recurrent_kernels.h"
#include "kernels/cuda/runtime/limits.h"

namespace conclave::kernels::cuda {
namespace {

class RecurrentGpu final : public RecurrentOperations {
 public:
  explicit RecurrentGpu(Stream& stream) : stream_(stream) {}

  void Convolve(Rows in, SequenceBatch batch, const Convolution& convolution, Rows out) override {
    stream_.QueueCall("Convolve", cuda::Convolve, in, batch, convolution, out);
  }

  void RunDeltaRule(const DeltaRule& rule, SequenceBatch batch, Rows out) override {
    stream_.Fail(CheckAtMost(rule.key_size, kMaxDeltaKeySize, "channels in a linear attention key"),
                 "RunDeltaRule");
    stream_.QueueCall("RunDeltaRule", cuda::RunDeltaRule, rule, batch, out);
  }

  void LookUpNgrams(const NgramLookup& lookup, SequenceBatch batch, Rows out) override {
    stream_.QueueCall("LookUpNgrams", cuda::LookUpNgrams, lookup, batch, out);
  }

 private:
  Stream& stream_;
};

}  // namespace

std::unique_ptr<RecurrentOperations> MakeRecurrentOperations(Stream& stream) {
  return std::make_unique<RecurrentGpu>(stream);
}

}  // namespace conclave::kernels::cuda
