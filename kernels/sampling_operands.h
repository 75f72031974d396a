// How tokens are drawn and scored. Every pointer here addresses device memory.
#pragma once

#include <cstdint>

namespace conclave::kernels {

// A sequence has a tally for each token of the vocabulary, which is the sum of these.
inline constexpr uint32_t kTallyInPrompt = 1;
inline constexpr uint32_t kTallyStops = 2;
inline constexpr uint32_t kTallyGenerated = 4;  // once for each time

// With x a logit plus its bias, a token of the prompt or the output gets
// x > 0 ? x / repetition : x * repetition. One that was generated n times, with n > 0, then loses
// presence + frequency * n.
struct LogitEdits {
  uint32_t* tallies = nullptr;    // [vocabulary]; if it is null, nothing is edited
  const float* biases = nullptr;  // [vocabulary], or null
  float repetition = 1;
  float presence = 0;
  float frequency = 0;
  // Before this position a token that stops is banned, unless the row has a mask to see to that.
  int32_t first_stop_position = 0;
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
  // This row's range in the assumed tokens, which count as generated though no tally has them.
  int32_t first_assumed = 0;
  int32_t assumed_count = 0;
  // If not null, token t may be drawn only if bit t % 32 of word t / 32 is set.
  const uint32_t* allowed = nullptr;
  LogitEdits edits;
};

// In place of a token: the logits held NaN or +infinity, or the mask and edits banned every token.
inline constexpr int32_t kNoToken = -1;

struct TokenScore {
  int32_t token = 0;
  int32_t rank = 0;  // 1 for the likeliest; among equals the lower token ranks first
  float logprob = 0;
};

}  // namespace conclave::kernels
