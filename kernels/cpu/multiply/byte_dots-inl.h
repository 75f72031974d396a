// Dot products of unsigned with signed bytes, four to a 32-bit lane, which Highway 1.0 lacks.
//
// Both kinds have:
//   Add(sums, weights, inputs)  adds to sums that began as zeros, and are in a form of their own
//   Finish(sums)                gives them as 32-bit integers
//   kLargestSum                 a bound on the sum of two products over all the calls of Add
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_BYTE_DOTS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_BYTE_DOTS_INL_H
#undef CONCLAVE_BYTE_DOTS_INL_H
#else
#define CONCLAVE_BYTE_DOTS_INL_H
#endif

#include <cstdint>
#include <limits>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

// Keeps a lane's sum as two of 16 bits.
struct PairedDots {
  static constexpr int kLargestSum = std::numeric_limits<int16_t>::max();

  static HWY_INLINE hn::Vec<Words> Add(hn::Vec<Words> sums, hn::Vec<Bytes> weights,
                                       hn::Vec<Words> inputs) {
    sums = hn::BitCast(Words(), hn::Add(hn::BitCast(Halves(), sums), Pairs(weights, inputs)));
#if HWY_ARCH_X86 && HWY_TARGET <= HWY_SSSE3
    // Otherwise GCC makes all of a span's products first, and keeps them on the stack.
    asm("" : "+v"(sums.raw));
#endif
    return sums;
  }

  static HWY_INLINE hn::Vec<Words> Finish(hn::Vec<Words> sums) {
    auto others = hn::Zero(Words());
    const auto some = hn::ReorderWidenMulAccumulate(
        Words(), hn::BitCast(Halves(), sums), hn::Set(Halves(), 1), hn::Zero(Words()), others);
    return hn::RearrangeToOddPlusEven(some, others);
  }

 private:
  static HWY_INLINE hn::Vec<Halves> Pairs(hn::Vec<Bytes> weights, hn::Vec<Words> inputs) {
#if HWY_TARGET == HWY_AVX3
    return {_mm512_maddubs_epi16(weights.raw, inputs.raw)};
#elif HWY_TARGET == HWY_AVX2
    return {_mm256_maddubs_epi16(weights.raw, inputs.raw)};
#elif HWY_TARGET == HWY_SSSE3
    return {_mm_maddubs_epi16(weights.raw, inputs.raw)};
#else
    const auto left = hn::BitCast(Halves(), weights);  // all below 128
    const auto right = hn::BitCast(Halves(), inputs);
    const auto low = [](auto pairs) HWY_ATTR { return hn::ShiftRight<8>(hn::ShiftLeft<8>(pairs)); };
    return hn::Add(hn::Mul(low(left), low(right)),
                   hn::Mul(hn::ShiftRight<8>(left), hn::ShiftRight<8>(right)));
#endif
  }
};

#if HWY_TARGET == HWY_AVX3
// VNNI. As assembly it needs no Highway target of its own, which would mean compiling every kernel
// once more, and GCC 12 does not copy the sums around it as it does with the intrinsic.
struct FusedDots {
  static constexpr int kLargestSum = std::numeric_limits<int32_t>::max() / 2;

  static HWY_INLINE hn::Vec<Words> Add(hn::Vec<Words> sums, hn::Vec<Bytes> weights,
                                       hn::Vec<Words> inputs) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums.raw) : "v"(weights.raw), "v"(inputs.raw));
    return sums;
  }

  static HWY_INLINE hn::Vec<Words> Finish(hn::Vec<Words> sums) { return sums; }
};
#endif

// Calls `use` with the best kind that the processor has.
template <typename Use>
HWY_INLINE void WithDots(Use use) {
#if HWY_TARGET == HWY_AVX3
  if (__builtin_cpu_supports("avx512vnni")) return use(FusedDots());
#endif
  use(PairedDots());
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
