// Attention in which every head reads the same rows. Each segment of a row's keys has a running
// softmax of its own, and the segments are then merged in order.
#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/cpu/attention/latent_sight.h"
#include "kernels/cpu/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention/latent_attention.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention/latent_scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

class SegmentAttention {
 public:
  SegmentAttention(const LatentAttention& attention, Rows queries, const KeySegment& segment)
      : attention_(attention),
        segment_(segment),
        heads_(queries.width / attention.recent.format.width),
        layout_(attention.value_width),
        scorer_(queries.row(segment.row.index), heads_, attention.recent.format.width) {
    thread_local std::vector<float> floats;
    thread_local std::vector<const float*> pointers;
    const size_t padded_heads = RoundUp(heads_, kLanes);
    largest_ = AlignedRoom(floats, padded_heads * (2 + kSpanKeys));
    totals_ = std::fill_n(largest_, padded_heads, -kInfinity);
    weights_ = std::fill_n(totals_, padded_heads, 0.0F);
    weight_rows_ = Room(pointers, heads_);
    for (int head = 0; head < heads_; ++head) weight_rows_[head] = weights_ + head * kSpanKeys;
  }

  void Run() {
    const LatentSight sight(attention_, segment_.row);
    std::fill(PartialOf(0), PartialOf(heads_), 0.0F);
    for (int first = segment_.begin; first < segment_.end; first += kSpanKeys) {
      const int keys = std::min(kSpanKeys, segment_.end - first);
      scorer_.Score({first, first + keys}, sight);
      for (int head = 0; head < heads_; head += kLanes) {
        RaiseLargest(head, keys);
        Weigh(head, keys);
      }
      Multiply(scorer_.values(), {.rows = weight_rows_,
                                  .groups = {0, DivideRoundingUp(attention_.value_width, kLanes)},
                                  .steps = {0, keys},
                                  .sums = PartialOf(0),
                                  .stride = layout_.stride,
                                  .resume = true});
    }
    for (int head = 0; head < heads_; ++head) {
      PartialOf(head)[layout_.largest] = largest_[head];
      PartialOf(head)[layout_.total] = totals_[head];
    }
  }

 private:
  float* PartialOf(int head) const { return segment_.results + head * layout_.stride; }

  HWY_INLINE Vector Scores(int key, int head) const {
    return hn::Mul(scorer_.Scores(key, head), Splat(attention_.score_scale));
  }

  // Rescales what a vector of heads has summed to their new largest scores.
  void RaiseLargest(int first_head, int keys) {
    const Vector before = Load(&largest_[first_head]);
    Vector largest = before;
    for (int key = 0; key < keys; ++key) largest = hn::Max(largest, Scores(key, first_head));
    Store(largest, &largest_[first_head]);
    float decays[kLanes];
    Store(ExpOfNonPositive(hn::Sub(before, largest)), decays);
    for (int head = first_head; head < std::min(first_head + kLanes, heads_); ++head) {
      const float decay = decays[head - first_head];
      if (decay == 1) continue;
      totals_[head] *= decay;
      float* sums = PartialOf(head);
      for (int index = 0; index < attention_.value_width; index += kLanes) {
        Store(hn::Mul(Load(sums + index), Splat(decay)), sums + index);
      }
    }
  }

  // The weights are written head by head, as the product with the values needs them.
  void Weigh(int first_head, int keys) {
    const Vector largest = Load(&largest_[first_head]);
    Vector total = Load(&totals_[first_head]);
    for (int key = 0; key < keys; ++key) {
      const Vector weight = ExpOfNonPositive(hn::Sub(Scores(key, first_head), largest));
      total = hn::Add(total, weight);
      float lanes[kLanes];
      Store(weight, lanes);
      for (int lane = 0; lane < kLanes; ++lane) {
        weights_[(first_head + lane) * kSpanKeys + key] = lanes[lane];
      }
    }
    Store(total, &totals_[first_head]);
  }

  const LatentAttention& attention_;
  const KeySegment& segment_;
  const int heads_;
  const PartialLayout layout_;
  LatentScorer scorer_;
  float* largest_;
  float* totals_;
  float* weights_;
  std::span<const float*> weight_rows_;
};

void AttendToSegment(const LatentAttention& attention, Rows queries, const KeySegment& segment) {
  SegmentAttention(attention, queries, segment).Run();
}

// The compiler vectorises this for each instruction set.
void MergeSegments(const LatentAttention& attention, int heads, std::span<const float> partials,
                   float* out) {
  const int width = attention.value_width;
  const PartialLayout layout(width);
  const size_t segment_floats = static_cast<size_t>(heads) * layout.stride;
  for (int head = 0; head < heads; ++head, out += width) {
    const float sink = attention.sinks != nullptr ? attention.sinks[head] : -kInfinity;
    const size_t first = static_cast<size_t>(head) * layout.stride;
    float largest = sink;
    for (size_t start = first; start < partials.size(); start += segment_floats) {
      largest = std::max(largest, partials[start + layout.largest]);
    }
    float total = std::exp(sink - largest);
    std::fill_n(out, width, 0.0F);
    for (size_t start = first; start < partials.size(); start += segment_floats) {
      const float* partial = &partials[start];
      const float share = std::exp(partial[layout.largest] - largest);
      total += share * partial[layout.total];
      for (int channel = 0; channel < width; ++channel) out[channel] += share * partial[channel];
    }
    for (int channel = 0; channel < width; ++channel) out[channel] /= total;
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(AttendToSegment);
HWY_EXPORT(MergeSegments);

void CpuDevice::AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                                Rows out) {
  if (queries.count == 0) return;
  ZeroPadding(batch, out);
  const int heads = queries.width / attention.recent.format.width;
  const auto count_keys = [&](const LiveRow& row) { return LatentSight(attention, row).keys(); };
  const auto attend = [&](const KeySegment& segment) {
    HWY_DYNAMIC_DISPATCH(AttendToSegment)(attention, queries, segment);
  };
  const auto merge = [&](const LiveRow& row, std::span<const float> partials) {
    HWY_DYNAMIC_DISPATCH(MergeSegments)(attention, heads, partials, out.row(row.index));
  };
  const size_t head_floats = PartialLayout(attention.value_width).stride;
  RunInSegments(pool_, batch,
                {.count_keys = count_keys,
                 .cost_per_key = queries.width + out.width,
                 .floats_per_segment = heads * head_floats,
                 .run = attend,
                 .finish = merge});
}

}  // namespace conclave::kernels::cpu
#endif
