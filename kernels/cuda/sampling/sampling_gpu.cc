#include "kernels/cuda/sampling/sampling_gpu.h"

#include "kernels/cuda/sampling/sampling.h"

namespace conclave::kernels::cuda {
namespace {

class SamplingGpu final : public SamplingOperations {
 public:
  SamplingGpu(Stream& stream, Scratch scratch) : stream_(stream), scratch_(scratch) {}

  void Sample(Rows logits, const SamplingRow* rows, const LogitEdit* edits,
              int32_t* tokens) override {
    Queue("Sample", cuda::Sample, scratch_, logits, rows, edits, tokens);
  }

  void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) override {
    Queue("Score", cuda::Score, scratch_, logits, tokens, top, out);
  }

 private:
  void Queue(const char* operation, auto launch, const auto&... arguments) {
    stream_.Queue(operation, [&] { launch(stream_.get(), arguments...); });
  }

  Stream& stream_;
  const Scratch scratch_;
};

}  // namespace

std::unique_ptr<SamplingOperations> MakeSamplingOperations(Stream& stream, Scratch scratch) {
  return std::make_unique<SamplingGpu>(stream, scratch);
}

}  // namespace conclave::kernels::cuda
