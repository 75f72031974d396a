// The operations that turn logits into tokens, under the contract of kernels/device.h. Every
// pointer in their arguments addresses device memory.
#pragma once

#include <cstdint>

#include "kernels/operands.h"

namespace conclave::kernels {

// Changes one logit to (x > 0 ? x / repetition : x * repetition) + offset, where x is the logit
// plus the bias. Penalties and bans (an offset of -infinity) are all of this form.
struct LogitEdit {
  int32_t token = 0;
  float repetition = 1;
  float offset = 0;
  float bias = 0;
};

// How to draw one row's token. The steps apply in vLLM's order: the mask, edits, temperature,
// min-p, top-k, top-p. Tokens that tie with the last one kept are kept too.
struct SamplingRow {
  uint64_t seed = 0;
  int32_t position = 0;   // of the token being drawn; with `seed`, it alone decides the noise
  float temperature = 0;  // 0 takes the largest logit
  float min_p = 0;
  int32_t top_k = 0;  // 0 keeps every token
  float top_p = 1;
  int32_t first_edit = 0;  // this row's range in the edits, which name a token at most once
  int32_t edit_count = 0;
  // If not null, token t may be drawn only if bit t % 32 of word t / 32 is set.
  const uint32_t* allowed = nullptr;
};

// In place of a token: the logits held NaN or +infinity, or the mask and edits banned every token.
inline constexpr int32_t kNoToken = -1;

struct TokenScore {
  int32_t token = 0;
  int32_t rank = 0;  // 1 for the likeliest; among equals the lower token ranks first
  float logprob = 0;
};

class SamplingOperations {
 public:
  virtual ~SamplingOperations() = default;

  // Draws one token for each row of logits, or kNoToken. The logits are left as they are.
  virtual void Sample(Rows logits, const SamplingRow* rows, const LogitEdit* edits,
                      int32_t* tokens) = 0;
  // Fills out[rows, 1 + top] from the log-softmax of each row: first the score of tokens[row], then
  // the `top` <= logits.width likeliest tokens in order. A row whose token is kNoToken, or whose
  // logits hold NaN or +infinity, gets kNoToken in its first score.
  virtual void Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) = 0;
};

// Those of DryDevice, which do nothing.
SamplingOperations& DrySampling();

}  // namespace conclave::kernels
