// The layout of a quantized matrix, and how it is read back as floats.
//
// It is cut into panels of kCodePanelRows rows. A panel is stored as one 32-bit word of each row,
// then the next word of each row, and so on. A word holds four 8-bit codes in order, or eight 4-bit
// ones with the first four in its bytes' low halves: either is what an integer dot product takes.
// FP8 has 16 bits in place of a word, because it is widened by way of float16.
//
// Where each row has its own scales and zero points, they are interleaved in the same way. Those
// that rows share stay as the HostMatrix had them.
//
// Every reader of floats gets the same one for a weight: its value, rounded once. The exception is
// ReadUnscaled, whose caller applies the scale.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_CODE_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_CODE_PANELS_INL_H
#undef CONCLAVE_CODE_PANELS_INL_H
#else
#define CONCLAVE_CODE_PANELS_INL_H
#endif

#include <algorithm>
#include <cstdlib>

#include "kernels/cpu/multiply/code_decoders-inl.h"
#include "kernels/cpu/multiply/tiles-inl.h"
#include "kernels/cpu/multiply_job.h"
#include "kernels/operands.h"
#include "kernels/packed_sections.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

// A panel is read in chunks of so many columns, few enough to fit the first-level cache as floats.
inline constexpr int kChunkColumns = 128;

inline PackedSections SectionsOf(const MatrixFormat& format) {
  const size_t rows = RoundUp(format.rows, kCodePanelRows);
  return {format, rows * RoundUp(format.columns, kCodeRun),
          format.group.rows == 1 ? rows * format.column_groups() : format.groups()};
}

// Null unless the matrix is permuted.
inline const int32_t* InputOrderOf(const Matrix& matrix) {
  if (!matrix.format.group.is_permuted) return nullptr;
  return reinterpret_cast<const int32_t*>(matrix.data + SectionsOf(matrix.format).input_order);
}

// It follows the sections, in every quantized matrix.
inline const WholeTable& WholeTableOf(const Matrix& matrix) {
  return *reinterpret_cast<const WholeTable*>(matrix.data + SectionsOf(matrix.format).end);
}

HWY_INLINE hn::Vec<Words> LoadWidenedBytes(const std::byte* from) {
  const hn::Rebind<uint8_t, Floats> bytes;
  return hn::PromoteTo(Words(), hn::LoadU(bytes, reinterpret_cast<const uint8_t*>(from)));
}

// Calls `use` with a function that loads a vector of scales, given the index of its first.
template <typename Use>
HWY_INLINE void WithScales(ScaleType type, const std::byte* from, Use use) {
  switch (type) {
    case ScaleType::kFloat32:
      return use([&](int at) HWY_ATTR { return LoadWidened<Encoding::kFloat32>(from + 4 * at); });
    case ScaleType::kBfloat16:
      return use([&](int at) HWY_ATTR { return LoadWidened<Encoding::kBfloat16>(from + 2 * at); });
    case ScaleType::kFloat16:
      return use([&](int at) HWY_ATTR { return LoadWidened<Encoding::kFloat16>(from + 2 * at); });
    case ScaleType::kFloat8:
      return use([&](int at) HWY_ATTR {
        return hn::Mul(Float8Decoder::LoadRun(from + at), Splat(Float8Decoder::kUnit));
      });
    case ScaleType::kExponent:
      return use([&](int at) HWY_ATTR {
        const auto bits = hn::ShiftLeft<23>(LoadWidenedBytes(from + at));
        // 2^-127 is subnormal.
        return hn::BitCast(Floats(), hn::Max(bits, hn::Set(Words(), 1 << 22)));
      });
  }
}

// These two fill whole vectors. What they read beyond `count` is still inside the matrix, since
// the table's room follows.
HWY_INLINE void WidenScales(ScaleType type, const std::byte* from, int count, float* to) {
  WithScales(type, from, [&](auto load) HWY_ATTR {
    for (int index = 0; index < count; index += kLanes) Store(load(index), to + index);
  });
}

HWY_INLINE void WidenZeroPoints(const std::byte* from, int count, int32_t* to) {
  for (int index = 0; index < count; index += kLanes) {
    hn::StoreU(hn::Mul(LoadWidenedBytes(from + index), hn::Set(Words(), 0x01010101)), Words(),
               to + index);
  }
}

// Reads the panels of a matrix, one chunk at a time.
class CodeReader {
 public:
  explicit CodeReader(const Matrix& matrix)
      : format_(matrix.format),
        data_(matrix.data),
        sections_(SectionsOf(format_)),
        column_groups_(format_.column_groups()),
        group_runs_(DivideRoundingUp(format_.group.columns, kCodeRun)) {}

  // Moves to the chunk from `first_column` on, and returns its width, padding included. Only
  // ReadUnscaled takes longer chunks.
  int Seek(int first_column, int columns = kChunkColumns) {
    const int end = std::min(first_column + columns, RoundUp(format_.columns, kCodeRun));
    runs_ = {first_column / kCodeRun, end / kCodeRun};
    groups_ = {runs_.begin / group_runs_, DivideRoundingUp(runs_.end, group_runs_)};
    return end - first_column;
  }

  // Gives the chunk in one panel to what sink.Begin() returns: Take(column, vector, weights) for
  // each vector, then End(). A vector's columns come in order, counted from the chunk's start.
  template <typename Sink>
  void Read(int panel, const Sink& sink) {
    LoadGroups(panel);
    switch (format_.encoding) {
      case Encoding::kFloat8:
        return Decode<Float8Decoder>(panel, sink);
      case Encoding::kInt8:
        return Decode<Int8Decoder>(panel, sink);
      case Encoding::kInt4:
        return Decode<Int4Decoder>(panel, sink);
      case Encoding::kTable4:
        return Decode<Table4Decoder>(panel, sink);
      default:
        std::abort();
    }
  }

  // Whether the matrix is FP8, and the rows of each panel share their scales, as in blocks of 128.
  bool has_block_scales() const {
    return format_.encoding == Encoding::kFloat8 && format_.group.rows % kCodePanelRows == 0 &&
           format_.group.columns % kLanes == 0;
  }

  bool StartsBlock(int panel) const { return panel * kCodePanelRows % format_.group.rows == 0; }

  // With block scales, ReadUnscaled leaves them out. This applies them to the chunk's inputs
  // instead, and fills whole vectors.
  HWY_INLINE void ScaleInputs(int panel, const float* inputs, float* scaled) const {
    const size_t first_scale =
        size_t{1} * panel * kCodePanelRows / format_.group.rows * column_groups_;
    const int width = (runs_.end - runs_.begin) * kCodeRun;
    for (int group = groups_.begin, column = 0; group < groups_.end; ++group) {
      float scales[kLanes];
      int32_t zeros[kLanes];
      Widen(first_scale + group, 1, scales, zeros);
      const Vector scale = Splat(scales[0] * Float8Decoder::kUnit);
      for (const int end = EndOf(group); column < end; column += kLanes) {
        Store(hn::Mul(LoadUpTo(inputs + column, width - column), scale), scaled + column);
      }
    }
  }

  template <typename Sink>
  void ReadUnscaled(int panel, const Sink& sink) const {
    Decode<Float8Decoder, /*Scales=*/false>(panel, sink);
  }

 private:
  static constexpr int kMaxGroups = kChunkColumns / kCodeRun;

  // Counted from the chunk's start.
  HWY_INLINE int EndOf(int group) const {
    return (std::min((group + 1) * group_runs_, runs_.end) - runs_.begin) * kCodeRun;
  }

  // Widens `count` scales and zero points from the one at `index` on.
  HWY_INLINE void Widen(size_t index, int count, float* scales, int32_t* zeros) const {
    const Grouping& group = format_.group;
    const std::byte* from = data_ + sections_.scales + index * BytesPerScale(group.scale_type);
    WidenScales(group.scale_type, from, count, scales);
    if (group.has_zero_points) WidenZeroPoints(data_ + sections_.zero_points + index, count, zeros);
  }

  // Leaves each row's scales and zero points for the chunk in `scales_` and `zeros_`.
  HWY_NOINLINE void LoadGroups(int panel) {
    const int groups = groups_.end - groups_.begin;
    if (format_.group.rows == 1) {
      const size_t index = (size_t{1} * panel * column_groups_ + groups_.begin) * kCodePanelRows;
      return Widen(index, groups * kCodePanelRows, scales_, zeros_);
    }
    // Each group of rows fills the panel from its first row on, and the next one overwrites that.
    const int first_row = panel * kCodePanelRows;
    const int end_row = std::min(first_row + kCodePanelRows, format_.rows);
    const int height = format_.group.rows;
    for (int64_t block = first_row / height; block * height < end_row; ++block) {
      float scales[kMaxGroups];
      int32_t zeros[kMaxGroups] = {};
      Widen(block * column_groups_ + groups_.begin, groups, scales, zeros);
      const auto place = static_cast<int>(std::max<int64_t>(block * height - first_row, 0));
      for (int group = 0; group < groups; ++group) {
        FillFrom(place, scales[group], scales_ + group * kCodePanelRows);
        FillFrom(place, zeros[group], zeros_ + group * kCodePanelRows);
      }
    }
  }

  template <typename Value>
  static HWY_INLINE void FillFrom(int place, Value value, Value* rows) {
    if (place > 0) return std::fill(rows + place, rows + kCodePanelRows, value);
    const hn::Rebind<Value, Floats> tag;
    CONCLAVE_UNROLL for (int row = 0; row < kCodePanelRows; row += kLanes) {
      hn::StoreU(hn::Set(tag, value), tag, rows + row);
    }
  }

  template <typename Decoder>
  HWY_INLINE Decoder MakeDecoder() const {
    if constexpr (std::is_empty_v<Decoder>) {
      return {};
    } else {
      return Decoder(data_ + sections_.table);
    }
  }

  template <typename Decoder>
  HWY_INLINE hn::Vec<Words> Zeros(int place) const {
    if (Decoder::kHasZero && format_.group.has_zero_points)
      return hn::Load(Words(), zeros_ + place);
    return hn::BitCast(Words(), hn::Set(Bytes(), 1 << (Decoder::kBits - 1)));
  }

  template <typename Decoder, bool Scales = true, typename Sink>
  HWY_NOINLINE void Decode(int panel, const Sink& target) const {
    constexpr ptrdiff_t kColumnBytes = kCodePanelRows * Decoder::kBits / 8;
    const auto decoder = MakeDecoder<Decoder>();
    const std::byte* codes = data_ + format_.row_bytes() * kCodePanelRows * panel +
                             runs_.begin * kCodeRun * kColumnBytes;
    auto sink = target.Begin();
    ptrdiff_t column = 0;
    // Without scales, the groups are all alike.
    for (int group = Scales ? groups_.begin : groups_.end - 1; group < groups_.end; ++group) {
      Vector scales[kCodePanelVectors];
      hn::Vec<Words> zeros[kCodePanelVectors];
      CONCLAVE_UNROLL for (int vector = 0; vector < kCodePanelVectors; ++vector) {
        const int place = (Scales ? group - groups_.begin : 0) * kCodePanelRows + vector * kLanes;
        scales[vector] = Splat(Decoder::kUnit);
        if constexpr (Scales) scales[vector] = hn::Mul(Load(scales_ + place), scales[vector]);
        zeros[vector] = Zeros<Decoder>(place);
      }
      for (const int end = EndOf(group); column < end; column += kQuadColumns) {
        FetchFromStream<kQuadColumns * kColumnBytes>(codes + column * kColumnBytes +
                                                     kPrefetchBytes);
        CONCLAVE_UNROLL for (int part = 0; part < kQuadColumns * kCodePanelVectors; ++part) {
          const int index = part / kCodePanelVectors;
          const int vector = part % kCodePanelVectors;
          const Vector values = decoder.Decode(codes, column, index, vector, zeros[vector]);
          sink.Take(column + index, vector, Scales ? hn::Mul(values, scales[vector]) : values);
        }
      }
    }
    sink.End();
  }

  MatrixFormat format_;
  const std::byte* data_;
  PackedSections sections_;
  int column_groups_;
  int group_runs_;
  Range runs_;
  Range groups_;
  HWY_ALIGN float scales_[kMaxGroups * kCodePanelRows];
  HWY_ALIGN int32_t zeros_[kMaxGroups * kCodePanelRows];
};

// A chunk of one panel as floats. It is a `Source` (see tiles-inl.h).
struct DecodedChunk {
  static constexpr int kVectors = 2;
  static constexpr int kGroups = kCodePanelVectors / kVectors;

  struct Sink {
    float* HWY_RESTRICT to;

    HWY_INLINE Sink Begin() const { return *this; }
    HWY_INLINE void Take(ptrdiff_t column, int vector, Vector weights) const {
      Store(weights, to + column * kCodePanelRows + vector * kLanes);
    }
    HWY_INLINE void End() const {}
  };

  struct Reader {
    const float* first;

    HWY_INLINE void Decode(ptrdiff_t column, Vector* vectors) const {
      vectors[0] = Load(first + column * kCodePanelRows);
      vectors[1] = Load(first + column * kCodePanelRows + kLanes);
    }
  };

  HWY_INLINE void Fill(CodeReader& reader, int panel) { reader.Read(panel, Sink{values}); }
  HWY_INLINE Reader Group(ptrdiff_t index) const { return {values + index * kVectors * kLanes}; }

  HWY_ALIGN float values[kChunkColumns * kCodePanelRows];  // [column][row]
};

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
