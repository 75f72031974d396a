// For testing the self-check: sound sampling operations, but for the calls that are struck.
#pragma once

#include <functional>
#include <string_view>
#include <utility>

#include "kernels/sampling_operations.h"

namespace conclave::kernels {

class FaultySampling final : public SamplingOperations {
 public:
  FaultySampling(SamplingOperations& sound, std::function<bool(std::string_view)> strikes)
      : sound_(sound), strikes_(std::move(strikes)) {}

  void Sample(Rows logits, const SamplingRow* rows, const int32_t* assumed,
              int32_t* tokens) override {
    sound_.Sample(logits, rows, assumed, tokens);
    if (strikes_("Sample")) ++tokens[logits.count - 1];
  }
  void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) override {
    sound_.Score(logits, tokens, top, out);
    if (strikes_("Score")) out[top].logprob += 0.1F;
  }
  void BeginPass(const PlannedStep& step, int pass, const int32_t* drawn,
                 const PassInputs& inputs) override {
    sound_.BeginPass(step, pass, drawn, inputs);
    if (strikes_("BeginPass")) ++inputs.positions[0];
  }
  void EndPass(const PlannedStep& step, int pass, const int32_t* drawn,
               const PassInputs& inputs) override {
    if (!strikes_("EndPass")) sound_.EndPass(step, pass, drawn, inputs);
  }
  void ZeroWords(void* words, int count) override {
    sound_.ZeroWords(words, strikes_("ZeroWords") ? count - 1 : count);
  }
  void PatchWords(const WordPatch* patches, int count, PatchRule rule, void* words) override {
    sound_.PatchWords(patches, strikes_("PatchWords") ? count - 1 : count, rule, words);
  }

 private:
  SamplingOperations& sound_;
  std::function<bool(std::string_view)> strikes_;
};

}  // namespace conclave::kernels
