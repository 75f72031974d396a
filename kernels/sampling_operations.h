// The operations that turn logits into tokens, and tokens into the next pass's rows, under the
// contract of kernels/device.h. Every pointer in their arguments addresses device memory.
#pragma once

#include <cstdint>

#include "kernels/operands.h"
#include "kernels/sampling_operands.h"
#include "kernels/slot_operands.h"

namespace conclave::kernels {

class SamplingOperations {
 public:
  virtual ~SamplingOperations() = default;

  // Draws one token for each row of logits, or kNoToken. The logits are left as they are.
  virtual void Sample(Rows logits, const SamplingRow* rows, const int32_t* assumed,
                      int32_t* tokens) = 0;
  // Fills out[rows, 1 + top] from the log-softmax of each row: first the score of tokens[row], then
  // the `top` <= logits.width likeliest tokens in order. A row whose token is kNoToken, or whose
  // logits hold NaN or +infinity, gets kNoToken in its first score.
  virtual void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) = 0;

  // Fills `inputs`, which must be as the step's previous pass left them. `drawn` has that pass's
  // tokens. The block's first pass must be padded as the model's was.
  virtual void BeginPass(const PlannedStep& step, int pass, const int32_t* drawn,
                         const PassInputs& inputs) = 0;
  // Leaves what the pass has drawn in the slots. After the model's, that is each sequence's last
  // verified token and its place, and all the verified ones are tallied.
  virtual void EndPass(const PlannedStep& step, int pass, const int32_t* drawn,
                       const PassInputs& inputs) = 0;

  // For keeping page tables, tallies and biases up to date. A word has 32 bits.
  virtual void ZeroWords(void* words, int count) = 0;
  virtual void PatchWords(const WordPatch* patches, int count, PatchRule rule, void* words) = 0;
};

// Those of DryDevice, which do nothing.
SamplingOperations& DrySampling();

}  // namespace conclave::kernels
