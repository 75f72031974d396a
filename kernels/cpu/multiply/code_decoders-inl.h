// Turns a panel's codes into floats, still without their scales. code_panels-inl.h has the layout.
//
// A decoder has:
//   kBits      of a code
//   kUnit      the power of two that its results are yet to be multiplied by
//   kHasZero   whether it reads `zeros`
//   Decode(codes, first, column, vector, zeros)
//              one of the four columns from `first` on, in one vector of rows. Each byte of a lane
//              of `zeros` is that row's zero point. The compiler does once what the four have in
//              common
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_CODE_DECODERS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_CODE_DECODERS_INL_H
#undef CONCLAVE_CODE_DECODERS_INL_H
#else
#define CONCLAVE_CODE_DECODERS_INL_H
#endif

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

inline constexpr int kCodePanelVectors = 4;
inline constexpr int kCodePanelRows = kCodePanelVectors * kLanes;
inline constexpr int kQuadColumns = 4;
inline constexpr int kVectorBytes = kLanes * sizeof(float);

HWY_INLINE hn::Vec<Bytes> LoadBytes(const std::byte* from, ptrdiff_t vector) {
  return hn::LoadU(Bytes(), reinterpret_cast<const uint8_t*>(from) + vector * kVectorBytes);
}

// One code in each byte.
HWY_INLINE hn::Vec<Bytes> LoadNibbles(const std::byte* codes, ptrdiff_t first, int vector) {
  const auto words =
      hn::BitCast(Words(), LoadBytes(codes, (first >> 3) * kCodePanelVectors + vector));
  return hn::And(hn::BitCast(Bytes(), hn::ShiftRightSame(words, static_cast<int>(first & 4))),
                 hn::Set(Bytes(), 15));
}

// Moves byte `from` of each word to byte `to`, and clears the others.
HWY_INLINE hn::Vec<Words> IsolateByte(hn::Vec<Bytes> bytes, int from, int to) {
  const auto pick = [&](uint32_t word) {
    return (0x80808080U & ~(0xFFU << 8 * to)) | (4 * word + from) << 8 * to;
  };
  HWY_ALIGN const uint32_t picks[] = {pick(0), pick(1), pick(2), pick(3)};
  const auto indices = hn::BitCast(Bytes(), hn::LoadDup128(hn::RebindToUnsigned<Floats>(), picks));
  return hn::BitCast(Words(), hn::TableLookupBytesOr0(bytes, indices));
}

// A difference fits a signed byte, so one subtraction serves four columns. The top of a word needs
// no sign extension. In exchange, a scale below 2^-102 loses bits.
struct Int4Decoder {
  static constexpr int kBits = 4;
  static constexpr float kUnit = 0x1p-24F;
  static constexpr bool kHasZero = true;

  HWY_INLINE Vector Decode(const std::byte* codes, ptrdiff_t first, int column, int vector,
                           hn::Vec<Words> zeros) const {
    const auto differences =
        hn::Sub(LoadNibbles(codes, first, vector), hn::BitCast(Bytes(), zeros));
    return hn::ConvertTo(Floats(), IsolateByte(differences, column, 3));
  }
};

struct Int8Decoder {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZero = true;

  HWY_INLINE Vector Decode(const std::byte* codes, ptrdiff_t first, int column, int vector,
                           hn::Vec<Words> zeros) const {
    const auto bytes = LoadBytes(codes + first * kCodePanelRows, vector);
    const auto zero = hn::And(zeros, hn::Set(Words(), 0xFF));
    return hn::ConvertTo(Floats(), hn::Sub(IsolateByte(bytes, column, 0), zero));
  }
};

// Moved down by one bit, an E4M3 code is a float16 of 1/256 its value, even if it is subnormal.
struct Float8Decoder {
  static constexpr int kBits = 8;
  static constexpr float kUnit = 256;
  static constexpr bool kHasZero = false;

  // Takes the code from the high byte of each lane.
  template <typename Lanes>
  static HWY_INLINE Lanes ToFloat16(Lanes codes) {
    return hn::And(hn::ShiftRight<1>(codes), hn::Set(hn::DFromV<Lanes>(), ~0x407F));
  }

  static HWY_INLINE Vector Widen(hn::Vec<hn::Half<Halves>> bits) {
    return hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<hwy::float16_t, Floats>(), bits));
  }

  static HWY_INLINE Vector WidenUpperHalf(hn::Vec<Halves> bits) {
#if HWY_TARGET == HWY_AVX2
    // By way of memory, since on AMD's cores extracting a half competes with widening it.
    HWY_ALIGN int16_t lanes[2 * kLanes];
    hn::Store(bits, Halves(), lanes);
    asm("" : "+m"(lanes));
    return Widen(hn::Load(hn::Half<Halves>(), lanes + kLanes));
#else
    return Widen(hn::UpperHalf(hn::Half<Halves>(), bits));
#endif
  }

  // One vector of codes that lie side by side.
  static HWY_INLINE Vector LoadRun(const std::byte* from) {
    const auto codes =
        hn::LoadU(hn::Rebind<int8_t, Floats>(), reinterpret_cast<const int8_t*>(from));
    return Widen(ToFloat16(hn::ShiftLeft<8>(hn::PromoteTo(hn::Half<Halves>(), codes))));
  }

  HWY_INLINE Vector Decode(const std::byte* codes, ptrdiff_t first, int column, int vector,
                           hn::Vec<Words> /*zeros*/) const {
    const auto pairs = hn::BitCast(
        Halves(), LoadBytes(codes + (first + column / 2 * 2) * kCodePanelRows, vector / 2));
    const auto bits = ToFloat16(column % 2 == 0 ? hn::ShiftLeft<8>(pairs) : pairs);
    return vector % 2 == 0 ? Widen(hn::LowerHalf(bits)) : WidenUpperHalf(bits);
  }
};

// Looks up each of a float's four bytes on its own, since only byte shuffles reach 16 entries on
// every instruction set.
class Table4Decoder {
 public:
  static constexpr int kBits = 4;
  static constexpr float kUnit = 1;
  static constexpr bool kHasZero = false;

  // planes[byte][code] is that byte of the table's entry.
  HWY_INLINE explicit Table4Decoder(const std::byte* planes) {
    CONCLAVE_UNROLL for (int byte = 0; byte < 4; ++byte) {
      planes_[byte] = hn::LoadDup128(Bytes(), reinterpret_cast<const uint8_t*>(planes) + 16 * byte);
    }
  }

  HWY_INLINE Vector Decode(const std::byte* codes, ptrdiff_t first, int column, int vector,
                           hn::Vec<Words> /*zeros*/) const {
    // Joining the bytes turns the order within 128 bits from columns to rows, so it is first turned
    // the other way.
    HWY_ALIGN static constexpr uint8_t kByColumn[] = {0, 4, 8,  12, 1, 5, 9,  13,
                                                      2, 6, 10, 14, 3, 7, 11, 15};
    const auto nibbles =
        hn::TableLookupBytes(LoadNibbles(codes, first, vector), hn::LoadDup128(Bytes(), kByColumn));
    hn::Vec<Halves> halves[2];  // the low and the high half of the floats, in a pair of columns
    CONCLAVE_UNROLL for (int half = 0; half < 2; ++half) {
      const auto low = hn::TableLookupBytes(planes_[2 * half], nibbles);
      const auto high = hn::TableLookupBytes(planes_[2 * half + 1], nibbles);
      halves[half] = hn::BitCast(Halves(), column < 2 ? hn::InterleaveLower(Bytes(), low, high)
                                                      : hn::InterleaveUpper(Bytes(), low, high));
    }
    return hn::BitCast(Floats(), column % 2 == 0
                                     ? hn::InterleaveLower(Halves(), halves[0], halves[1])
                                     : hn::InterleaveUpper(Halves(), halves[0], halves[1]));
  }

 private:
  hn::Vec<Bytes> planes_[4];
};

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
