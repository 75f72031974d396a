#include "kernels/cuda/sampling/sampling_gpu.h"

#include "kernels/cuda/sampling/sampling.h"
#include "kernels/cuda/sampling/slots.h"

namespace conclave::kernels::cuda {
namespace {

class SamplingGpu final : public SamplingOperations {
 public:
  SamplingGpu(Stream& stream, Scratch scratch) : stream_(stream), scratch_(scratch) {}

  void Sample(Rows logits, const SamplingRow* rows, const int32_t* assumed,
              int32_t* tokens) override {
    stream_.QueueCall("Sample", cuda::Sample, scratch_, logits, rows, assumed, tokens);
  }

  void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) override {
    stream_.QueueCall("Score", cuda::Score, scratch_, logits, tokens, top, out);
  }

  void BeginPass(const PlannedStep& step, int pass, const int32_t* drawn,
                 const PassInputs& inputs) override {
    stream_.QueueCall("BeginPass", cuda::BeginPass, step, pass, drawn, inputs);
  }

  void EndPass(const PlannedStep& step, int pass, const int32_t* drawn,
               const PassInputs& inputs) override {
    stream_.QueueCall("EndPass", cuda::EndPass, step, pass, drawn, inputs);
  }

  void ZeroWords(void* words, int count) override {
    stream_.QueueCall("ZeroWords", cuda::ZeroWords, words, count);
  }

  void PatchWords(const WordPatch* patches, int count, PatchRule rule, void* words) override {
    stream_.QueueCall("PatchWords", cuda::PatchWords, patches, count, rule, words);
  }

 private:
  Stream& stream_;
  const Scratch scratch_;
};

}  // namespace

std::unique_ptr<SamplingOperations> MakeSamplingOperations(Stream& stream, Scratch scratch) {
  return std::make_unique<SamplingGpu>(stream, scratch);
}

}  // namespace conclave::kernels::cuda
