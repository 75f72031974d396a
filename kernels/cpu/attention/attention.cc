// Paged attention with a running softmax.
//
// A query takes its keys in spans that start at multiples of kSpanTokens, and within a span adds
// its values in order of position. So its result depends on no page, chunk or neighbouring query.
#include <algorithm>
#include <cmath>
#include <vector>

#include <hwy/cache_control.h>

#include "kernels/cpu/attention/attention_layout.h"
#include "kernels/cpu/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention/attention.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/multiply/code_decoders-inl.h"
#include "kernels/cpu/multiply/tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

constexpr int kSpanTokens = 128;

// FP8 codes come without their scales, and in units of Float8Decoder::kUnit.
template <Encoding Stored>
HWY_INLINE Vector LoadCached(const std::byte* from) {
  if constexpr (Stored == Encoding::kFloat8) {
    return Float8Decoder::LoadRun(from);
  } else {
    return LoadWidened<Stored>(from);
  }
}

// An FP8 key's scale is applied to its scores and a value's to its weights, which takes one
// multiplication for each position rather than for each channel.
struct SpanScales {
  void LoadBlock(int first, const std::byte* stored) {
    for (int index = 0; index < kBlockTokens; index += kLanes) {
      const std::byte* from = stored + index * sizeof(uint16_t);
      Store(hn::Mul(LoadWidened<Encoding::kBfloat16>(from), Splat(Float8Decoder::kUnit)),
            factors + first + index);
    }
  }

  void Apply(Range positions, float* numbers) const {
    for (int index = positions.begin / kLanes * kLanes; index < positions.end; index += kLanes) {
      Store(hn::Mul(Load(numbers + index), Load(factors + index)), numbers + index);
    }
  }

  float factors[kSpanTokens];
};

// The keys of a span, as a source whose steps are channels and whose outputs are positions.
// Blocks are too small and scattered for the processor to see them coming. So reading a span's keys
// fetches its values, and reading its values fetches the next span's keys.
template <Encoding Stored>
struct SpanKeys {
  static constexpr int kVectors = 1;

  struct Reader {
    const std::byte* keys;
    ptrdiff_t to_values;

    HWY_INLINE void Decode(ptrdiff_t channel, Vector* vectors) const {
      const std::byte* from = keys + channel * kBlockTokens * BytesPerValue(Stored);
      hwy::Prefetch(from + to_values);
      *vectors = LoadCached<Stored>(from);
    }
  };

  HWY_INLINE Reader Group(size_t index) const {
    const size_t position = index * kLanes;
    return {blocks[position / kBlockTokens] + position % kBlockTokens * BytesPerValue(Stored),
            to_values};
  }

  const std::byte* blocks[kSpanTokens / kBlockTokens];
  ptrdiff_t to_values;
};

// The values of a span, as a source whose steps are positions and whose outputs are channels.
template <Encoding Stored>
struct SpanValues {
  static constexpr int kVectors = 1;

  struct Row {
    const std::byte* values;
    const std::byte* upcoming_keys;
  };

  struct Reader {
    const Row* rows;
    size_t offset;

    HWY_INLINE void Decode(ptrdiff_t position, Vector* vectors) const {
      hwy::Prefetch(rows[position].upcoming_keys + offset);
      *vectors = LoadCached<Stored>(rows[position].values + offset);
    }
  };

  HWY_INLINE Reader Group(size_t index) const {
    return {rows, index * kLanes * BytesPerValue(Stored)};
  }

  Row rows[kSpanTokens];
};

struct Query {
  ptrdiff_t offset;  // within the queries, and within the output
  Range visible;     // absolute positions
  float largest_score;
  float total_weight;
};

Query StartQuery(const AttentionTask& task, int index) {
  const int row = index / task.group;
  const int head = task.kv_head * task.group + index % task.group;
  const int end = task.sequence.first_position + row + 1;
  const float* sinks = task.params.sinks;
  return {.offset = ptrdiff_t{task.sequence.first_row + row} * task.queries.width +
                    head * task.cache.head_size,
          .visible = {task.params.window > 0 ? std::max(0, end - task.params.window) : 0, end},
          .largest_score = sinks != nullptr ? sinks[head] : -kInfinity,
          .total_weight = sinks != nullptr ? 1.0F : 0.0F};
}

// The part of `positions` that lies in the span at `start`, counted from there.
Range WithinSpan(Range positions, int start) {
  return {std::clamp(positions.begin - start, 0, kSpanTokens),
          std::clamp(positions.end - start, 0, kSpanTokens)};
}

// Turns the visible scores into weights, and rescales the query's sums to its new largest score.
void UpdateSoftmax(Query& query, Range visible, float score_scale, float* scores,
                   std::span<float> sums) {
  const int begin = visible.begin / kLanes * kLanes;
  const Vector first = Splat(static_cast<float>(visible.begin));
  const Vector end = Splat(static_cast<float>(visible.end));
  Vector positions = hn::Add(hn::Iota(Floats(), 0), Splat(static_cast<float>(begin)));
  Vector largest = Splat(query.largest_score);
  for (int index = begin; index < visible.end; index += kLanes) {
    const auto seen = hn::And(hn::Ge(positions, first), hn::Lt(positions, end));
    const Vector scaled = hn::Mul(Load(scores + index), Splat(score_scale));
    const Vector score = hn::IfThenElse(seen, scaled, Splat(-kInfinity));
    Store(score, scores + index);
    largest = hn::Max(largest, score);
    positions = hn::Add(positions, Splat(kLanes));
  }
  const float largest_score = MaxOf(largest);
  if (largest_score > query.largest_score) {
    const float decay = std::exp(query.largest_score - largest_score);
    query.largest_score = largest_score;
    query.total_weight *= decay;
    for (size_t index = 0; index < sums.size(); index += kLanes) {
      Store(hn::Mul(Load(&sums[index]), Splat(decay)), &sums[index]);
    }
  }
  Vector total = Splat(0);
  for (int index = begin; index < visible.end; index += kLanes) {
    const Vector weight = ExpOfNonPositive(hn::Sub(Load(scores + index), Splat(largest_score)));
    Store(weight, scores + index);
    total = hn::Add(total, weight);
  }
  query.total_weight += SumOf(total);
}

// Takes one task through its spans.
template <Encoding Stored>
class Attention {
 public:
  Attention(const AttentionTask& task, std::vector<float>& scratch)
      : task_(task), stride_(RoundUp(task.cache.head_size, kLanes)) {
    scratch.assign(static_cast<size_t>(task.query_count) * stride_, 0);
    sums_ = scratch.data();
    for (int index = 0; index < task.query_count; ++index) {
      queries_[index] = StartQuery(task, task.first_query + index);
    }
  }

  void Run() {
    const int count = task_.query_count;
    const Range visible{queries_[0].visible.begin, queries_[count - 1].visible.end};
    const int tile_size = DivideRoundingUp(count, DivideRoundingUp(count, kMaxTileRows));
    for (int start = visible.begin / kSpanTokens * kSpanTokens; start < visible.end;
         start += kSpanTokens) {
      FindSpan(start, visible);
      for (int first = 0; first < count; first += tile_size) {
        AttendTile(start, first, std::min(tile_size, count - first));
      }
    }
    for (int index = 0; index < count; ++index) Finish(index);
  }

 private:
  static constexpr bool kScaled = Stored == Encoding::kFloat8;

  void FindSpan(int start, Range visible) {
    const auto find = [&](int position) {
      return FindBlock(task_.cache, task_.sequence, task_.kv_head,
                       std::min(position, visible.end - 1));
    };
    const size_t row_bytes = task_.cache.head_size * BytesPerValue(Stored);
    const auto [begin, end] = WithinSpan(visible, start);
    for (int first = begin - begin % kBlockTokens; first < end; first += kBlockTokens) {
      const CacheBlock block = find(start + first);
      const CacheBlock upcoming = find(start + first + kSpanTokens);
      keys_.blocks[first / kBlockTokens] = block.keys;
      keys_.to_values = block.values - block.keys;
      if constexpr (kScaled) {
        hwy::Prefetch(upcoming.scales);
        key_scales_.LoadBlock(first, block.scales);
        value_scales_.LoadBlock(first, block.scales + kBlockTokens * sizeof(uint16_t));
      }
      for (int row = 0; row < kBlockTokens; ++row) {
        values_.rows[first + row] = {block.values + row * row_bytes,
                                     upcoming.keys + row * row_bytes};
      }
    }
  }

  void AttendTile(int start, int first, int count) {
    const float* inputs[kMaxTileRows];
    Range visible[kMaxTileRows];
    for (int index = 0; index < count; ++index) {
      inputs[index] = task_.queries.floats() + queries_[first + index].offset;
      visible[index] = WithinSpan(queries_[first + index].visible, start);
    }
    const Range any{visible[0].begin, visible[count - 1].end};
    if (any.empty()) return;
    Multiply(keys_, {.rows = std::span(inputs, count),
                     .groups = {any.begin / kLanes, DivideRoundingUp(any.end, kLanes)},
                     .steps = {0, task_.cache.head_size},
                     .sums = scores_,
                     .stride = kSpanTokens});
    for (int index = 0; index < count; ++index) {
      if (visible[index].empty()) continue;
      if constexpr (kScaled) key_scales_.Apply(visible[index], ScoresOf(index));
      UpdateSoftmax(queries_[first + index], visible[index], task_.params.score_scale,
                    ScoresOf(index), std::span(SumsOf(first + index), stride_));
      if constexpr (kScaled) value_scales_.Apply(visible[index], ScoresOf(index));
    }

    // The queries share the positions that all of them see, and take the others alone. A weight of
    // zero would not do instead: it lets an infinite value through as NaN.
    const Range all{visible[count - 1].begin, visible[0].end};
    const int split = std::max(all.begin, all.end);
    for (int index = 0; index < count; ++index) {
      AddValues(first, {index, index + 1},
                {visible[index].begin, std::min(all.begin, visible[index].end)});
    }
    AddValues(first, {0, count}, all);
    for (int index = 0; index < count; ++index) {
      AddValues(first, {index, index + 1}, {split, visible[index].end});
    }
  }

  // `members` counts from the tile's `first` query.
  void AddValues(int first, Range members, Range positions) {
    if (positions.empty()) return;
    const float* weights[kMaxTileRows];
    for (int index = members.begin; index < members.end; ++index) weights[index] = ScoresOf(index);
    Multiply(values_, {.rows = {weights + members.begin, weights + members.end},
                       .groups = {0, stride_ / kLanes},
                       .steps = positions,
                       .sums = SumsOf(first + members.begin),
                       .stride = stride_,
                       .resume = true});
  }

  void Finish(int query) {
    const int head_size = task_.cache.head_size;
    const Vector total = Splat(queries_[query].total_weight);
    float* out = task_.out.floats() + queries_[query].offset;
    for (int index = 0; index < head_size; index += kLanes) {
      StoreUpTo(hn::Div(Load(SumsOf(query) + index), total), out + index, head_size - index);
    }
  }

  float* ScoresOf(int member) { return scores_ + member * kSpanTokens; }
  float* SumsOf(int query) const { return sums_ + query * stride_; }

  HWY_ALIGN float scores_[kMaxTileRows * kSpanTokens];
  const AttentionTask& task_;
  const int stride_;
  float* sums_;
  Query queries_[kMaxTaskQueries];
  SpanKeys<Stored> keys_;
  SpanValues<Stored> values_;
  SpanScales key_scales_;
  SpanScales value_scales_;
};

void RunTask(const AttentionTask& task) {
  thread_local std::vector<float> scratch;
  switch (task.cache.encoding) {
    case Encoding::kFloat8:
      return Attention<Encoding::kFloat8>(task, scratch).Run();
    case Encoding::kBfloat16:
      return Attention<Encoding::kBfloat16>(task, scratch).Run();
    case Encoding::kFloat16:
      return Attention<Encoding::kFloat16>(task, scratch).Run();
    default:
      return Attention<Encoding::kFloat32>(task, scratch).Run();
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(RunTask);

void CpuDevice::Attend(Rows queries, SequenceBatch batch, const PagedCache& cache,
                       AttentionParams params, Rows out) {
  if (queries.count == 0) return;
  ZeroPadding(batch, out);
  const int heads = queries.width / cache.head_size;
  const int group = heads / cache.kv_heads;
  // Large tasks share the most loads, but every thread should get one.
  const int task_queries =
      std::min(kMaxTaskQueries, DivideRoundingUp(queries.count * heads, pool_.threads()));
  const auto tasks_per_head = [&](const SequenceRows& sequence) {
    return DivideRoundingUp(sequence.row_count * group, task_queries);
  };
  pool_.ForEachTask(
      batch.count,
      [&](int index) -> ThreadPool::JobSize {
        const SequenceRows& sequence = batch.sequences[index];
        const int64_t length = sequence.first_position + sequence.row_count;
        return {.tasks = tasks_per_head(sequence) * cache.kv_heads,
                .cost = 2 * length * sequence.row_count * queries.width};
      },
      [&](int index, int task) {
        const SequenceRows& sequence = batch.sequences[index];
        const int per_head = tasks_per_head(sequence);
        // The last rows see the most, so they go first and the short tasks even out the finish.
        const int first = (per_head - 1 - task % per_head) * task_queries;
        const AttentionTask work{
            .queries = queries,
            .out = out,
            .cache = cache,
            .params = params,
            .sequence = sequence,
            .kv_head = task / per_head,
            .group = group,
            .first_query = first,
            .query_count = std::min(task_queries, sequence.row_count * group - first)};
        HWY_DYNAMIC_DISPATCH(RunTask)(work);
      });
}

}  // namespace conclave::kernels::cpu
#endif
