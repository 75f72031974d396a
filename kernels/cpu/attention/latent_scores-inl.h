// Multiplies all the heads of one row's query by cached latent rows, a span of them at a time. A
// lane owns one head, so the keys can stay as they are stored and need no horizontal sum.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_LATENT_SCORES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_LATENT_SCORES_INL_H
#undef CONCLAVE_LATENT_SCORES_INL_H
#else
#define CONCLAVE_LATENT_SCORES_INL_H
#endif

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "kernels/cpu/attention/key_segments.h"
#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/multiply/code_decoders-inl.h"
#include "kernels/cpu/multiply/tiles-inl.h"
#include "kernels/cpu/scratch.h"
#include "kernels/microscaled_row.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

// Float32 values as a `Source` (see tiles-inl.h) whose groups are single vectors.
struct StridedFloats {
  static constexpr int kVectors = 1;

  struct Reader {
    const float* first;
    ptrdiff_t step_stride;

    HWY_INLINE void Decode(ptrdiff_t step, Vector* vectors) const {
      *vectors = Load(first + step * step_stride);
    }
  };

  HWY_INLINE Reader Group(ptrdiff_t index) const {
    return {data + index * group_stride, step_stride};
  }

  const float* data;
  ptrdiff_t group_stride;
  ptrdiff_t step_stride;
};

// Writes whole vectors, but reads only `count` values.
template <Encoding Stored>
HWY_INLINE void WidenRun(const std::byte* from, int count, float* to, float scale = 1) {
  constexpr size_t kBytes = BytesPerValue(Stored);
  const auto widen = [scale](const std::byte* values) HWY_ATTR {
    if constexpr (Stored == Encoding::kFloat8) {
      return hn::Mul(Float8Decoder::LoadRun(values), Splat(scale * Float8Decoder::kUnit));
    } else {
      return LoadWidened<Stored>(values);
    }
  };
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) Store(widen(from + index * kBytes), to + index);
  if (index == count) return;
  HWY_ALIGN std::byte tail[kLanes * kBytes] = {};
  std::copy(from + index * kBytes, from + count * kBytes, tail);
  Store(widen(tail), to + index);
}

inline void ReadMicroscaled(const std::byte* row, LatentRowFormat format, float* to) {
  static constexpr auto kPairs = [] {
    std::array<std::array<float, 2>, 256> pairs{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      pairs[byte] = {DecodeFloat4(byte), DecodeFloat4(byte >> 4)};
    }
    return pairs;
  }();
  const MicroscaledRow layout(format);
  const int channels = format.group_channels();
  const ptrdiff_t code_bytes = ptrdiff_t{format.groups()} * format.group_bytes();
  for (ptrdiff_t index = 0; !layout.has_bytes() && index < code_bytes; ++index) {
    std::memcpy(to + 2 * index, &kPairs[static_cast<size_t>(row[index])], sizeof(kPairs[0]));
  }
  for (int group = 0; group < format.groups(); ++group, to += channels) {
    const float unit = layout.has_bytes() ? Float8Decoder::kUnit : 1;
    const Vector scale = Splat(layout.Scale(row, group) * unit);
    const std::byte* codes = row + ptrdiff_t{group} * format.group_bytes();
    for (int index = 0; index < channels; index += kLanes) {
      const Vector values =
          layout.has_bytes() ? Float8Decoder::LoadRun(codes + index) : Load(to + index);
      Store(hn::Mul(values, scale), to + index);
    }
  }
}

// `to` has room for the row, rounded up to 32 channels, and for a vector beyond.
inline void ReadLatent(StoredLatent latent, float* to) {
  using enum Encoding;
  const auto& [row, format] = latent;
  if (format.is_microscaled()) return ReadMicroscaled(row, format, to);
  if (format.encoding == kFloat32) return WidenRun<kFloat32>(row, format.width, to);
  if (format.encoding == kBfloat16) return WidenRun<kBfloat16>(row, format.width, to);
  if (format.encoding == kFloat16) return WidenRun<kFloat16>(row, format.width, to);
  const Float8RowLayout layout(format);
  const auto* scales = reinterpret_cast<const float*>(row);
  for (int first = 0; first < layout.narrow_channels; first += kLatentScaleChannels) {
    WidenRun<kFloat8>(row + layout.codes_offset + first,
                      std::min(kLatentScaleChannels, layout.narrow_channels - first), to + first,
                      *scales++);
  }
  WidenRun<kBfloat16>(row + layout.wide_offset, format.wide_channels, to + layout.narrow_channels);
}

// A thread may have only one at a time.
class LatentScorer {
 public:
  LatentScorer(const float* query, int heads, int width)
      : width_(width),
        padded_heads_(RoundUp(heads, kLanes)),
        // An odd number of cache lines spreads a channel's values over the sets of the cache.
        key_stride_(RoundUp(width, 2 * kLineFloats) + kLineFloats) {
    thread_local std::vector<float> scratch;
    keys_ =
        AlignedRoom(scratch, kSpanKeys * (key_stride_ + padded_heads_) + padded_heads_ * width_);
    scores_ = keys_ + kSpanKeys * key_stride_;
    float* panels = scores_ + kSpanKeys * padded_heads_;
    for (int head = 0; head < padded_heads_; ++head) {
      float* lane = panels + head / kLanes * kLanes * width_ + head % kLanes;
      for (ptrdiff_t channel = 0; channel < width; ++channel) {
        lane[channel * kLanes] = head < heads ? query[head * width_ + channel] : 0;
      }
    }
    query_ = {panels, kLanes * width_, kLanes};
  }

  // Takes the rows find(key) for up to kSpanKeys keys.
  template <typename Find>
  void Score(Range keys, Find find) {
    const float* rows[kSpanKeys];
    float* decoded = keys_;
    for (int key = keys.begin; key < keys.end; ++key, decoded += key_stride_) {
      ReadLatent(find(key), decoded);
      rows[key - keys.begin] = decoded;
    }
    Multiply(query_, {.rows = std::span(rows, keys.end - keys.begin),
                      .groups = {0, padded_heads_ / kLanes},
                      .steps = {0, static_cast<int>(width_)},
                      .sums = scores_,
                      .stride = padded_heads_});
  }

  // Of the vector of heads from `head` on. Keys count from the first of the span.
  HWY_INLINE Vector Scores(int key, int head) const {
    return Load(scores_ + key * padded_heads_ + head);
  }
  // Its steps are the span's keys, and its outputs their channels.
  StridedFloats values() const { return {keys_, kLanes, key_stride_}; }

 private:
  const ptrdiff_t width_;
  const int padded_heads_;
  const int key_stride_;
  float* keys_;
  float* scores_;
  StridedFloats query_;
};

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
