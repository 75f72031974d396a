// What must touch every logit (the survey and the draw) is cut into slices for many blocks. Between
// them, one block for each row turns its filters into thresholds.
#include <algorithm>
#include <cmath>
#include <limits>

#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/sampling/logit_search.h"
#include "kernels/cuda/sampling/sampling.h"
#include "kernels/logit_edits.h"
#include "kernels/sampling_noise.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kSliceGroups = 16;
constexpr int kSliceTokens = kSliceGroups * kGroupTokens;

// Which tokens a row may draw. A token's weight is its probability relative to the largest logit's.
struct Filter {
  bool draws;  // or else the row has its token already
  float largest;
  float least_logit;
  float least_weight;
  // A token can beat the largest logit only if uniform < weight * reach.
  float reach;
};

struct Candidate {
  double score = -kInfinity;
  int32_t token = kNoToken;
};

// As many rows as the scratch has room for, and what is kept there for each.
struct Round {
  Rows logits;
  int groups;
  int slices;
  const SamplingRow* settings;  // null when scoring
  Candidate* winners;           // [rows, slices]
  Filter* filters;              // [rows]
  float* maxima;                // [rows, groups]
  Rows spare;                   // the edited logits, or when scoring a list of tokens

  __device__ bool HasEdits(int row) const {
    return settings != nullptr &&
           (settings[row].edits.tallies != nullptr || settings[row].allowed != nullptr);
  }
  __device__ float* MaximaOf(int row) const { return maxima + ptrdiff_t{row} * groups; }
  __device__ SurveyedLogits Logits(int row) const {
    return {HasEdits(row) ? spare.row(row) : logits.row(row), logits.width, MaximaOf(row)};
  }

  LaunchShape BlockPerSlice() const {
    return {dim3(logits.count, slices), dim3(std::min(groups, kSliceGroups / 2) * kLanes),
            kCollectiveBytes};
  }
  LaunchShape BlockPerRow() const {
    const int threads = ThreadsFor(groups * kLanes);
    return {dim3(logits.count), dim3(threads), SearchSharedBytes(threads)};
  }
};

// Calls run(round, its first row) until all the rows are done.
template <typename Run>
void ForEachRound(Scratch scratch, Rows logits, const SamplingRow* settings, Run run) {
  Round round{};
  round.groups = DivideRoundingUp(logits.width, kGroupTokens);
  round.slices = DivideRoundingUp(round.groups, kSliceGroups);
  const size_t row_bytes = round.slices * sizeof(Candidate) + sizeof(Filter) +
                           (round.groups + logits.width) * sizeof(float);
  const size_t capacity = std::max<size_t>(scratch.bytes / row_bytes, 1);
  for (int first = 0; first < logits.count; first += round.logits.count) {
    const size_t rows = std::min<size_t>(capacity, logits.count - first);
    round.logits = logits.slice(first, static_cast<int>(rows));
    round.settings = settings == nullptr ? nullptr : settings + first;
    round.winners = reinterpret_cast<Candidate*>(scratch.data);
    round.filters = reinterpret_cast<Filter*>(round.winners + rows * round.slices);
    round.maxima = reinterpret_cast<float*>(round.filters + rows);
    round.spare = {round.maxima + rows * round.groups, round.logits.count, logits.width};
    run(round, first);
  }
}

// Calls visit(group) for this warp's groups of the block's slice.
template <typename Visit>
__device__ void ForEachGroupOfSlice(const Round& round, Visit visit) {
  const int first = static_cast<int>(blockIdx.y) * kSliceGroups;
  const int end = std::min(first + kSliceGroups, round.groups);
  for (int group = first + WarpIndex(); group < end; group += WarpCount()) visit(group);
}

// Adding -infinity leaves a NaN where the model failed, so that a mask cannot hide that.
__device__ float Masked(float logit, int token, const uint32_t* allowed) {
  const bool banned = allowed != nullptr && (allowed[token / 32] >> token % 32 & 1) == 0;
  return banned ? logit - kInfinity : logit;
}

__device__ void EditSlice(const Round& round, int row, const int32_t* assumed) {
  const int begin = static_cast<int>(blockIdx.y) * kSliceTokens;
  const int end = std::min(begin + kSliceTokens, round.logits.width);
  const float* logits = round.logits.row(row);
  float* edited = round.spare.row(row);
  const SamplingRow settings = round.settings[row];
#pragma unroll 4
  for (int token = begin + ThreadIndex(); token < end; token += ThreadCount()) {
    const float logit = Masked(__ldg(logits + token), token, settings.allowed);
    edited[token] =
        settings.edits.tallies == nullptr ? logit : EditLogit(logit, token, settings, assumed);
  }
  __syncthreads();
}

// Applies the mask and the edits, and finds each group's largest logit. NaN counts as +infinity.
__global__ void SurveyKernel(Round round, const int32_t* assumed) {
  const int row = static_cast<int>(blockIdx.x);
  if (round.HasEdits(row)) EditSlice(round, row, assumed);
  const SurveyedLogits logits = round.Logits(row);
  ForEachGroupOfSlice(round, [&](int group) {
    const LaneLogits lane = logits.Load(group);
    float largest = -kInfinity;
#pragma unroll
    for (const float logit : lane.values) largest = fmaxf(largest, fminf(logit, kInfinity));
    largest = WarpReduce(largest, Largest());
    if (LaneIndex() == 0) round.MaximaOf(row)[group] = largest;
  });
}

// The temperature divides a difference, which at worst overflows to -infinity.
__device__ float Weight(float logit, float largest, float temperature) {
  return expf((logit - largest) / temperature);
}

// Every logit of at least `weight` reaches this, whatever the roundings.
__device__ float LogitBelow(float weight, float largest, float temperature) {
  return fmaf(temperature, logf(weight) - 0.01F, largest);
}

// Weights are added in fixed point. The steps are so fine that a whole vocabulary's roundings come
// to about one of a float's.
constexpr float kWeightSteps = 0x1p40F;
__device__ uint64_t ToSteps(float weight) {
  return static_cast<uint64_t>(llrintf(weight * kWeightSteps));
}

// The highest weight that keeps the share top_p of what the filter keeps.
__device__ float NucleusFloor(const SurveyedLogits& logits, const Filter& filter,
                              const SamplingRow& settings) {
  const auto measure = [&](float logit) {
    const float weight = Weight(logit, filter.largest, settings.temperature);
    return weight >= filter.least_weight ? ToSteps(weight) : 0;
  };
  const auto floor_for = [&](float weight) {
    return fmaxf(filter.least_logit, LogitBelow(fmaxf(weight, 0.5F / kWeightSteps), filter.largest,
                                                settings.temperature));
  };
  uint64_t steps = 0;
  logits.ForEachAtLeast(floor_for(0), [&](int /*token*/, float logit) { steps += measure(logit); });
  const uint64_t total = BlockReduce(steps, Sum());
  const auto share = static_cast<uint64_t>(ceil(settings.top_p * static_cast<double>(total)));
  const uint64_t target = share == 0 ? 1 : share;
  // Even all together, the weights below this are less than the share that is cut.
  const float negligible =
      static_cast<float>(total - target) / kWeightSteps / static_cast<float>(logits.count);
  const Threshold last =
      FindThreshold(logits, floor_for(negligible), filter.largest, target, measure);
  return Weight(last.logit, filter.largest, settings.temperature);
}

__global__ void __launch_bounds__(kMaxBlockThreads) FilterKernel(Round round, int32_t* tokens) {
  constexpr float kSmallestWeight = std::numeric_limits<float>::min();
  const int row = static_cast<int>(blockIdx.x);
  const SamplingRow settings = round.settings[row];
  const SurveyedLogits logits = round.Logits(row);
  Filter filter{};
  filter.largest = LargestLogit(logits);
  const int likeliest =
      fabsf(filter.largest) < kInfinity ? FirstAtLeast(logits, filter.largest) : kNoToken;
  filter.draws = likeliest != kNoToken && settings.temperature != 0;
  if (filter.draws) {
    filter.least_weight = fminf(fmaxf(settings.min_p, kSmallestWeight), 1);
    filter.least_logit = LogitBelow(filter.least_weight, filter.largest, settings.temperature);
    if (settings.top_k > 0 && settings.top_k < logits.count) {
      const Threshold last = KthLargest(logits, filter.largest, settings.top_k);
      filter.least_logit = fmaxf(filter.least_logit, last.logit);
    }
    if (settings.top_p < 1) filter.least_weight = NucleusFloor(logits, filter, settings);
  }
  if (ThreadIndex() != 0) return;
  if (filter.draws) {
    const double uniform = UniformNoise(NoiseKey(settings.seed, settings.position), likeliest);
    // This is exp(-noise), with room for the weights' roundings.
    filter.reach = static_cast<float>(-1.001 * log1p(-uniform));
  }
  round.filters[row] = filter;
  tokens[row] = likeliest;
}

// The best of the block's candidates. Among equals it is the lowest token.
__device__ Candidate BestInBlock(Candidate own) {
  const double best = BlockReduce(own.score, Largest(), double{-kInfinity});
  const uint32_t inverse = own.score == best ? ~static_cast<uint32_t>(own.token) : 0;
  return {best, static_cast<int32_t>(~BlockReduce(inverse, Largest()))};
}

// Gumbel-max over a slice.
__global__ void DrawKernel(Round round) {
  const int row = static_cast<int>(blockIdx.x);
  const Filter filter = round.filters[row];
  if (!filter.draws) return;
  const SamplingRow settings = round.settings[row];
  const SurveyedLogits logits = round.Logits(row);
  const uint64_t key = NoiseKey(settings.seed, settings.position);
  Candidate best;
  const auto consider = [&](int token, float logit) {
    const float weight = Weight(logit, filter.largest, settings.temperature);
    if (weight < filter.least_weight) return;
    const double uniform = UniformNoise(key, token);
    if (uniform >= weight * filter.reach) return;
    const double exponent = (static_cast<double>(logit) - filter.largest) / settings.temperature;
    const double score = exponent + GumbelNoise(uniform);
    if (score > best.score) best = {score, token};
  };
  ForEachGroupOfSlice(round,
                      [&](int group) { logits.VisitGroup(group, filter.least_logit, consider); });
  best = BestInBlock(best);
  if (ThreadIndex() == 0) round.winners[blockIdx.x * round.slices + blockIdx.y] = best;
}

__global__ void PickKernel(Round round, int32_t* tokens) {
  if (!round.filters[blockIdx.x].draws) return;
  const Candidate* winners = round.winners + blockIdx.x * round.slices;
  Candidate best;
  for (int slice = ThreadIndex(); slice < round.slices; slice += ThreadCount()) {
    if (winners[slice].score > best.score) best = winners[slice];
  }
  best = BestInBlock(best);
  if (ThreadIndex() == 0) tokens[blockIdx.x] = best.token;
}

// One warp lists the tokens above `last`, and the lowest of those that tie with it, `top` in all.
__device__ void ListLikeliest(const SurveyedLogits& logits, Threshold last, int top,
                              int32_t* list) {
  int listed = 0;
  auto ties_wanted = static_cast<int>(last.from_ties);
  const auto list_group = [&](int group) {
    const LaneLogits lane = logits.Load(group);
#pragma unroll
    for (int turn = 0; turn < kLogitsPerLane; ++turn) {
      // The padding comes last, when no more ties are wanted.
      const bool ties = lane.values[turn] == last.logit;
      const unsigned tying = __ballot_sync(kAllLanes, ties);
      const bool wanted =
          ties ? CountLanesBefore(tying) < ties_wanted : lane.values[turn] > last.logit;
      const unsigned listing = __ballot_sync(kAllLanes, wanted);
      if (wanted) list[listed + CountLanesBefore(listing)] = lane.token(turn);
      listed += __popc(listing);
      ties_wanted -= __popc(tying);
    }
  };
  for (int first = 0; first < logits.groups() && listed < top; first += kLanes) {
    const int group = first + LaneIndex();
    unsigned groups =
        __ballot_sync(kAllLanes, group < logits.groups() && logits.maxima[group] >= last.logit);
    for (; groups != 0; groups &= groups - 1) list_group(first + FirstLane(groups));
  }
}

__device__ bool RanksBefore(int token, float logit, int other_token, float other_logit) {
  return logit > other_logit || (logit == other_logit && token < other_token);
}

__global__ void __launch_bounds__(kMaxBlockThreads)
    ScoreKernel(Round round, const int32_t* tokens, int top, TokenScore* all_scores) {
  const int row = static_cast<int>(blockIdx.x);
  const SurveyedLogits logits = round.Logits(row);
  const int32_t chosen = tokens[row];
  TokenScore* scores = all_scores + ptrdiff_t{row} * (1 + top);
  const float largest = LargestLogit(logits);
  if (chosen == kNoToken || fabsf(largest) == kInfinity) {
    for (int index = ThreadIndex(); index <= top; index += ThreadCount()) {
      scores[index] = {.token = kNoToken};
    }
    return;
  }

  const float chosen_logit = logits.values[chosen];
  uint64_t steps = 0;
  int before = 0;
  logits.ForEachAtLeast(-kInfinity, [&](int token, float logit) {
    steps += ToSteps(Weight(logit, largest, 1));
    before += RanksBefore(token, logit, chosen, chosen_logit) ? 1 : 0;
  });
  const double log_total = log(static_cast<double>(BlockReduce(steps, Sum())) / kWeightSteps);
  const auto score = [&](int32_t token, int rank) -> TokenScore {
    const double logit = logits.values[token];
    return {token, rank, static_cast<float>(logit - largest - log_total)};
  };
  before = BlockReduce(before, Sum());
  if (ThreadIndex() == 0) scores[0] = score(chosen, before + 1);
  if (top == 0) return;

  auto* list = reinterpret_cast<int32_t*>(round.spare.row(row));
  const Threshold last = KthLargest(logits, largest, top);
  if (WarpIndex() == 0) ListLikeliest(logits, last, top, list);
  __syncthreads();
  for (int index = ThreadIndex(); index < top; index += ThreadCount()) {
    const int32_t token = list[index];
    int rank = 1;
    for (int other = 0; other < top; ++other) {
      const int32_t rival = list[other];
      rank += RanksBefore(rival, logits.values[rival], token, logits.values[token]) ? 1 : 0;
    }
    scores[rank] = score(token, rank);
  }
}

}  // namespace

void Sample(cudaStream_t stream, Scratch scratch, Rows logits, const SamplingRow* rows,
            const int32_t* assumed, int32_t* tokens) {
  ForEachRound(scratch, logits, rows, [&](const Round& round, int first) {
    Launch(SurveyKernel, round.BlockPerSlice(), stream, round, assumed);
    Launch(FilterKernel, round.BlockPerRow(), stream, round, tokens + first);
    Launch(DrawKernel, round.BlockPerSlice(), stream, round);
    Launch(PickKernel, {dim3(round.logits.count), dim3(kLanes)}, stream, round, tokens + first);
  });
}

void Score(cudaStream_t stream, Scratch scratch, Rows logits, const int32_t* tokens, int top,
           TokenScore* out) {
  ForEachRound(scratch, logits, nullptr, [&](const Round& round, int first) {
    Launch(SurveyKernel, round.BlockPerSlice(), stream, round, nullptr);
    Launch(ScoreKernel, round.BlockPerRow(), stream, round, tokens + first, top,
           out + ptrdiff_t{first} * (1 + top));
  });
}

}  // namespace conclave::kernels::cuda
