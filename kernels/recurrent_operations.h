// The operations whose rows depend on a sequence's last few tokens, or on a state that sums up all
// of them. Their contract is that of kernels/latent_operations.h. Each writes what later steps will
// read to float32 caches, by position, so a step that is run again finds all that it found before.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/cache_rows.h"
#include "base/matrix_format.h"
#include "kernels/latent_operations.h"
#include "kernels/operands.h"

namespace conclave::kernels {

// A causal convolution of each channel, and then SiLU. Tap i weighs the token that lies
// (taps - 1 - i) * dilation back, which before the sequence's start is zero.
struct Convolution {
  const float* weights = nullptr;  // [taps, channels]
  int taps = 0;
  int dilation = 1;
  LatentCache past;
  bool accumulates = false;  // whether the result is added to the output

  constexpr int Reach(int tap) const { return (taps - 1 - tap) * dilation; }
  // The first that lies within the sequence.
  constexpr int FirstTap(int position) const {
    return position < Reach(0) ? taps - 1 - position / dilation : 0;
  }
};

inline constexpr int kMaxTaps = 8;

// The gated delta rule of Gated DeltaNet and of KDA. Consecutive value heads share a key head.
// Queries and keys are divided by sqrt(their sum of squares + 1e-6), and queries also by the root
// of their size. For each token, a value head's state S of [key size, value size] then becomes
//   S = diag(exp(g)) S,  and then  S += sigmoid(strength) k (v - S^T k)^T,
// and the output is S^T q. With x a decay's logit plus its bias, and r = exp(log_rates[head]), g is
// -r softplus(x), or least_decay * sigmoid(r x) if that is not 0.
//
// There is no chunked form: it would round differently from this one.
struct DeltaRule {
  // All five are float32, and are overwritten.
  Runs queries;
  Runs keys;
  Runs values;
  Rows decays;     // one for each value head, or for each of its key channels
  Rows strengths;  // one for each value head

  int key_heads = 0;
  int key_size = 0;
  int value_size = 0;
  const float* log_rates = nullptr;
  const float* decay_biases = nullptr;  // as many as a row has decays
  float least_decay = 0;

  LatentCache states;  // a row of all heads, after every kTokensPerState tokens
  LatentCache past;    // a row of past_width() for each token since

  constexpr int value_heads() const { return strengths.width; }
  constexpr int head_decays() const { return decays.width / value_heads(); }
  // A row of the past has the keys and then these.
  constexpr int past_values() const { return key_heads * key_size; }
  constexpr int past_decays() const { return past_values() + value_heads() * value_size; }
  constexpr int past_strengths() const { return past_decays() + decays.width; }
  constexpr int past_width() const { return past_strengths() + value_heads(); }
};

// Some rows of an embedding table, as a checkpoint stores them. They need not be aligned.
struct TablePart {
  const std::byte* values = nullptr;
  const std::byte* scales = nullptr;
};

// A table that is too large for a device, and stays in host memory.
struct HostTable {
  const TablePart* parts = nullptr;
  int part_count = 0;  // rows beyond the last part start over at the first
  // Of each part: plain floats, or FP8 with scales. The last may have fewer rows, which no hash
  // passes.
  MatrixFormat format;
};

// Embeddings of hashed n-grams: DeepSeek's Engram, and Qwen's per-layer embeddings. With t[i] the
// id of the token i places back, the hash of length n is the exclusive or of t[i] * multipliers[i]
// for i < n, in 64 bits. Each length from 2 on has `heads` rows: offset + hash % prime.
struct NgramLookup {
  const int32_t* tokens = nullptr;
  const int32_t* ids = nullptr;  // of each token; null if those are the tokens
  // Its id stands for whatever lies before the sequence's start. If it `restarts`, then also for
  // all that lies before an earlier one of it.
  int32_t padding_token = 0;
  bool restarts = false;
  int longest = 0;
  int heads = 0;
  const int64_t* multipliers = nullptr;  // [longest]
  const int64_t* primes = nullptr;       // [longest - 1, heads]
  const int64_t* offsets = nullptr;      // likewise
  HostTable table;
  LatentCache past;  // a token for each row

  constexpr int rows_of_a_token() const { return (longest - 1) * heads; }
};

class RecurrentOperations {
 public:
  virtual ~RecurrentOperations() = default;

  // Both are float32.
  virtual void Convolve(Rows in, SequenceBatch batch, const Convolution& convolution, Rows out) = 0;
  // `out` is [rows, value heads * value_size].
  virtual void RunDeltaRule(const DeltaRule& rule, SequenceBatch batch, Rows out) = 0;
  // `out` gets each token's rows of the table, end to end.
  virtual void LookUpNgrams(const NgramLookup& lookup, SequenceBatch batch, Rows out) = 0;
};

}  // namespace conclave::kernels
