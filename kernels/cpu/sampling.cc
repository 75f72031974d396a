// Draws and scores tokens. Nothing sorts the vocabulary: each filter becomes a threshold.
#include "kernels/cpu/sampling.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "kernels/logit_edits.h"
#include "kernels/sampling_noise.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/sampling.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

using Values = std::span<const float>;

// Each thread keeps its own, since they are as long as the vocabulary.
struct Scratch {
  std::vector<float> edited;
  std::vector<float> weights;
  std::vector<float> candidates;
};

Scratch& ScratchFor(size_t vocabulary) {
  thread_local Scratch scratch;
  scratch.weights.resize(vocabulary);
  scratch.candidates.reserve(vocabulary);
  return scratch;
}

HWY_INLINE Vector LoadAt(Values values, size_t index, float padding) {
  return LoadUpTo(&values[index], static_cast<int>(values.size() - index), padding);
}

// Calls visit(index), in order, for each value that reaches `floor`, which `visit` may raise.
template <typename Visit>
HWY_INLINE void ForEachAtLeast(Values values, const float& floor, Visit visit) {
  for (size_t first = 0; first < values.size(); first += kLanes) {
    if (hn::AllFalse(Floats(), hn::Ge(LoadAt(values, first, -kInfinity), Splat(floor)))) continue;
    const size_t end = std::min(first + kLanes, values.size());
    for (size_t index = first; index < end; ++index) {
      if (values[index] >= floor) visit(static_cast<int32_t>(index));
    }
  }
}

// Is not finite if the logits hold NaN or +infinity, or nothing but -infinity.
float Largest(Values logits) {
  Vector largest = Splat(-kInfinity);
  auto broken = hn::FirstN(Floats(), 0);
  for (size_t index = 0; index < logits.size(); index += kLanes) {
    const Vector logit = LoadAt(logits, index, -kInfinity);
    largest = hn::Max(largest, logit);
    broken = hn::Or(broken, hn::IsNaN(logit));
  }
  return hn::AllFalse(Floats(), broken) ? MaxOf(largest) : kInfinity;
}

// Keeps the best `k` seen so far, and ignores whatever cannot displace one of them.
float KthLargest(Values logits, size_t k, std::vector<float>& candidates) {
  float floor = -kInfinity;
  const auto keep_best = [&] {
    std::nth_element(candidates.begin(), candidates.begin() + (k - 1), candidates.end(),
                     std::greater());
    candidates.resize(k);
    floor = std::nextafter(candidates.back(), kInfinity);
  };
  candidates.clear();
  ForEachAtLeast(logits, floor, [&](int32_t token) {
    candidates.push_back(logits[token]);
    if (candidates.size() >= 2 * k + 32) keep_best();
  });
  keep_best();
  return candidates.back();
}

// Gives each logit that reaches `floor` its probability relative to the largest, and the rest zero.
// The temperature divides a difference, which at worst overflows to -infinity.
void Weigh(Values logits, float largest, float temperature, float floor, float* weights) {
  for (size_t index = 0; index < logits.size(); index += kLanes) {
    const Vector logit = LoadAt(logits, index, -kInfinity);
    const Vector exponent = hn::Div(hn::Sub(logit, Splat(largest)), Splat(temperature));
    StoreUpTo(hn::IfThenElseZero(hn::Ge(logit, Splat(floor)), ExpOfNonPositive(exponent)),
              weights + index, static_cast<int>(logits.size() - index));
  }
}

// Adds in short runs, since a float that holds the likeliest token's weight would drop the tail's.
double SumAtLeast(Values weights, float floor) {
  constexpr size_t kRun = 32 * kLanes;
  double total = 0;
  for (size_t first = 0; first < weights.size(); first += kRun) {
    Vector sum = Splat(0);
    const size_t end = std::min(first + kRun, weights.size());
    for (size_t index = first; index < end; index += kLanes) {
      const Vector weight = LoadAt(weights, index, 0);
      sum = hn::Add(sum, hn::IfThenElseZero(hn::Ge(weight, Splat(floor)), weight));
    }
    total += SumOf(sum);
  }
  return total;
}

// The highest floor that keeps the share `top_p` of the weights that reach `floor`.
float NucleusFloor(Values weights, float floor, double top_p, std::vector<float>& candidates) {
  const double total = SumAtLeast(weights, floor);
  // Even all together, the weights below this are less than the share that is cut.
  const double negligible = (1 - top_p) * total / static_cast<double>(weights.size());
  floor = std::clamp(static_cast<float>(negligible), floor, 1.0F);
  candidates.clear();
  ForEachAtLeast(weights, floor, [&](int32_t token) { candidates.push_back(weights[token]); });

  // Positive floats are ordered like their bits, so a bisection ends on an exact weight.
  auto low = std::bit_cast<uint32_t>(floor);
  auto high = std::bit_cast<uint32_t>(1.0F);
  while (low < high) {
    const uint32_t middle = (low + high + 1) / 2;
    if (SumAtLeast(candidates, std::bit_cast<float>(middle)) >= top_p * total) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return std::bit_cast<float>(low);
}

// Adding -infinity leaves a NaN where the model failed, so that a mask cannot hide that.
void ApplyMask(const uint32_t* allowed, std::span<float> logits) {
  for (size_t first = 0; first < logits.size(); first += kLanes) {
    const auto bits = static_cast<uint32_t>(allowed[first / 32] >> first % 32);
    // It may read eight bytes.
    const auto bytes = std::bit_cast<std::array<uint8_t, 8>>(uint64_t{bits});
    const Vector ban =
        hn::IfThenZeroElse(hn::LoadMaskBits(Floats(), bytes.data()), Splat(-kInfinity));
    StoreUpTo(hn::Add(LoadAt(logits, first, 0), ban), &logits[first],
              static_cast<int>(logits.size() - first));
  }
}

// A bit for each of the kLanes tokens from `first` on that has a tally or a bias.
uint64_t MarkedTokens(const LogitEdits& edits, size_t first) {
  const hn::RebindToUnsigned<Floats> tag;
  auto marked =
      hn::RebindMask(Floats(), hn::Ne(hn::LoadU(tag, edits.tallies + first), hn::Zero(tag)));
  if (edits.biases != nullptr)
    marked = hn::Or(marked, hn::Ne(Load(edits.biases + first), Splat(0)));
  std::array<uint8_t, 8> bytes = {};
  hn::StoreMaskBits(Floats(), marked, bytes.data());
  return std::bit_cast<uint64_t>(bytes);
}

// It visits only the few tokens that may change, each once.
void EditLogits(const SamplingRow& row, const int32_t* assumed, std::span<float> logits) {
  const auto edit = [&](size_t token) {
    logits[token] = EditLogit(logits[token], static_cast<int32_t>(token), row, assumed);
  };
  const size_t tail = logits.size() / kLanes * kLanes;
  for (size_t first = 0; first < tail; first += kLanes) {
    for (uint64_t bits = MarkedTokens(row.edits, first); bits != 0; bits &= bits - 1) {
      edit(first + std::countr_zero(bits));
    }
  }
  for (size_t token = tail; token < logits.size(); ++token) edit(token);
  const std::span own(assumed + row.first_assumed, row.assumed_count);
  for (auto each = own.begin(); each != own.end(); ++each) {
    const size_t token = *each;
    if (token >= tail || std::ranges::find(own, *each) != each) continue;
    if ((MarkedTokens(row.edits, token - token % kLanes) >> token % kLanes & 1) == 0) edit(token);
  }
}

Values ApplyEdits(Values logits, const SamplingRow& row, const int32_t* assumed,
                  std::vector<float>& edited) {
  if (row.edits.tallies == nullptr && row.allowed == nullptr) return logits;
  edited.assign(logits.begin(), logits.end());
  if (row.allowed != nullptr) ApplyMask(row.allowed, edited);
  if (row.edits.tallies != nullptr) EditLogits(row, assumed, edited);
  return edited;
}

int32_t FirstAtLeast(Values logits, float floor) {
  int32_t first = kNoToken;
  ForEachAtLeast(logits, floor, [&](int32_t token) {
    first = token;
    floor = kInfinity;
  });
  return first;
}

// Gumbel-max over the tokens whose weights reach `floor`.
int32_t Draw(Values logits, float largest, Values weights, float floor, const SamplingRow& row) {
  const uint64_t key = NoiseKey(row.seed, row.position);
  int32_t winner = kNoToken;
  double best = -kInfinity;
  // A token can beat `best` only if uniform < weight * reach, with room for the weight's rounding.
  double reach = kInfinity;
  ForEachAtLeast(weights, floor, [&](int32_t token) {
    const double uniform = UniformNoise(key, token);
    if (HWY_LIKELY(uniform >= weights[token] * reach)) return;
    const double exponent = (static_cast<double>(logits[token]) - largest) / row.temperature;
    if (const double score = exponent + GumbelNoise(uniform); score > best) {
      winner = token;
      best = score;
      reach = 1.001 * std::exp(-best);
    }
  });
  return winner;
}

int32_t SampleRow(Values logits, const SamplingRow& row, const int32_t* assumed) {
  Scratch& scratch = ScratchFor(logits.size());
  logits = ApplyEdits(logits, row, assumed, scratch.edited);
  const float largest = Largest(logits);
  if (!std::isfinite(largest)) return kNoToken;
  if (row.temperature == 0) return FirstAtLeast(logits, largest);

  const bool has_top_k = row.top_k > 0 && std::cmp_less(row.top_k, logits.size());
  const float logit_floor =
      has_top_k ? KthLargest(logits, row.top_k, scratch.candidates) : -kInfinity;
  Weigh(logits, largest, row.temperature, logit_floor, scratch.weights.data());
  float floor = std::clamp(row.min_p, std::numeric_limits<float>::min(), 1.0F);
  if (row.top_p < 1) floor = NucleusFloor(scratch.weights, floor, row.top_p, scratch.candidates);
  return Draw(logits, largest, scratch.weights, floor, row);
}

int32_t RankOf(Values logits, int32_t token) {
  int32_t rank = 1;
  ForEachAtLeast(logits, logits[token], [&](int32_t other) {
    if (other < token || logits[other] > logits[token]) ++rank;
  });
  return rank;
}

// Sets the token of each score, likeliest first.
void FindLikeliest(Values logits, std::span<TokenScore> top, std::vector<float>& candidates) {
  if (top.empty()) return;
  const float last = KthLargest(logits, top.size(), candidates);
  auto ties_wanted = std::ranges::count(candidates, last);
  size_t found = 0;
  ForEachAtLeast(logits, last, [&](int32_t token) {
    if (logits[token] > last || ties_wanted-- > 0) top[found++].token = token;
  });
  std::ranges::sort(top, {}, [&](const TokenScore& score) {
    return std::pair(-logits[score.token], score.token);
  });
}

void ScoreRow(Values logits, int32_t token, std::span<TokenScore> out) {
  const float largest = Largest(logits);
  if (token == kNoToken || !std::isfinite(largest)) {
    std::ranges::fill(out, TokenScore{.token = kNoToken});
    return;
  }
  Scratch& scratch = ScratchFor(logits.size());
  out[0] = {.token = token, .rank = RankOf(logits, token)};
  FindLikeliest(logits, out.subspan(1), scratch.candidates);
  for (size_t rank = 1; rank < out.size(); ++rank) out[rank].rank = static_cast<int32_t>(rank);

  Weigh(logits, largest, 1, -kInfinity, scratch.weights.data());
  const double log_total = std::log(SumAtLeast(scratch.weights, 0));
  for (TokenScore& score : out) {
    score.logprob =
        static_cast<float>(static_cast<double>(logits[score.token]) - largest - log_total);
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(SampleRow);
HWY_EXPORT(ScoreRow);

void CpuSampling::Sample(Rows logits, const SamplingRow* rows, const int32_t* assumed,
                         int32_t* tokens) {
  pool_.ForEach(logits.count, logits.width, [&](int row) {
    const std::span<const float> values(logits.row(row), logits.width);
    tokens[row] = HWY_DYNAMIC_DISPATCH(SampleRow)(values, rows[row], assumed);
  });
}

void CpuSampling::Score(Rows logits, const int32_t* tokens, int top, TokenScore* out) {
  pool_.ForEach(logits.count, logits.width, [&](int row) {
    const std::span<const float> values(logits.row(row), logits.width);
    const std::span<TokenScore> scores(out + ptrdiff_t{row} * (1 + top), 1 + top);
    HWY_DYNAMIC_DISPATCH(ScoreRow)(values, tokens[row], scores);
  });
}

}  // namespace conclave::kernels::cpu
#endif
