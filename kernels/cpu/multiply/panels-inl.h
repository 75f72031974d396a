// The layout of plain floating-point weights. Quantized ones are in code_panels-inl.h.
//
// A matrix is cut into panels of kPanelRows rows. A panel is stored column after column, so that a
// multiply reads it once from start to end. FloatPanels is a `Source` (see tiles-inl.h) whose
// groups are panels.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_PANELS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_PANELS_INL_H
#undef CONCLAVE_PANELS_INL_H
#else
#define CONCLAVE_PANELS_INL_H
#endif

#include <utility>

#include "kernels/cpu/multiply/tiles-inl.h"
#include "kernels/operands.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

inline constexpr int kPanelRows = 2 * kLanes;

// The row of a panel that is stored at `place` within each column. In bfloat16 the two vectors
// alternate, so that a shift yields one and a mask the other.
constexpr int RowStoredAt(Encoding encoding, int place) {
  return encoding == Encoding::kBfloat16 ? place / 2 + place % 2 * kLanes : place;
}

template <Encoding Stored>
struct FloatPanels {
  static constexpr int kVectors = 2;
  static constexpr ptrdiff_t kColumnBytes = kPanelRows * BytesPerValue(Stored);

  struct Reader {
    const std::byte* panel;
    Lookahead ahead = {panel + kPrefetchBytes / 2, kColumnBytes};

    HWY_INLINE void Decode(ptrdiff_t column, Vector* vectors) {
      const std::byte* from = panel + column * kColumnBytes;
      ahead.Fetch<kColumnBytes>();
      if constexpr (Stored == Encoding::kBfloat16) {
        const hn::RebindToUnsigned<Floats> words;
        const auto pairs = hn::LoadU(words, reinterpret_cast<const uint32_t*>(from));
        vectors[0] = hn::BitCast(Floats(), hn::ShiftLeft<16>(pairs));
        vectors[1] = hn::BitCast(Floats(), hn::And(pairs, hn::Set(words, 0xFFFF0000)));
      } else {
        vectors[0] = LoadWidened<Stored>(from);
        vectors[1] = LoadWidened<Stored>(from + kColumnBytes / 2);
      }
    }
  };

  HWY_INLINE Reader Group(ptrdiff_t index) const {
    return {matrix.data + (first_panel + index) * matrix.format.columns * kColumnBytes};
  }

  HWY_INLINE void FetchAhead(Reader& reader, int groups, Turn turn) const {
    const ptrdiff_t columns = matrix.format.columns;
    const ptrdiff_t next = reader.panel - matrix.data + groups * columns * kColumnBytes;
    if (turn.count == 1 || std::cmp_greater_equal(next, matrix.format.value_bytes())) return;
    reader.ahead = Lookahead{matrix.data + next, kColumnBytes}.PartFor(turn, columns);
  }

  Matrix matrix;
  int first_panel;
};

// Calls `use` with the source that decodes `matrix`, which is not quantized, from `first_panel` on.
template <typename Use>
HWY_INLINE void WithPanels(const Matrix& matrix, int first_panel, Use use) {
  if (matrix.format.encoding == Encoding::kFloat32) {
    use(FloatPanels<Encoding::kFloat32>{matrix, first_panel});
  } else if (matrix.format.encoding == Encoding::kBfloat16) {
    use(FloatPanels<Encoding::kBfloat16>{matrix, first_panel});
  } else {
    use(FloatPanels<Encoding::kFloat16>{matrix, first_panel});
  }
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
