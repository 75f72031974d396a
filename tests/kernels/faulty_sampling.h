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

  void Sample(Rows logits, const SamplingRow* rows, const LogitEdit* edits,
              int32_t* tokens) override {
    sound_.Sample(logits, rows, edits, tokens);
    if (strikes_("Sample")) ++tokens[logits.count - 1];
  }
  void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) override {
    sound_.Score(logits, tokens, top, out);
    if (strikes_("Score")) out[top].logprob += 0.1F;
  }

 private:
  SamplingOperations& sound_;
  std::function<bool(std::string_view)> strikes_;
};

}  // namespace conclave::kernels
