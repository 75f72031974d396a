// Vector helpers that all the kernels share.
//
// Highway includes this once per instruction set.
#if defined(CONCLAVE_VECTORS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef CONCLAVE_VECTORS_INL_H
#undef CONCLAVE_VECTORS_INL_H
#else
#define CONCLAVE_VECTORS_INL_H
#endif

#include <algorithm>
#include <cstddef>
#include <limits>
#include <type_traits>

#include <hwy/contrib/math/math-inl.h>
#include <hwy/highway.h>

#include "base/encoding.h"

// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define CONCLAVE_UNROLL _Pragma("GCC unroll 16")

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Bytes = hn::Repartition<uint8_t, Floats>;
using Halves = hn::Repartition<int16_t, Floats>;
using Words = hn::RebindToSigned<Floats>;

inline constexpr int kLanes = hn::MaxLanes(Floats());
inline constexpr int kRegisters = HWY_TARGET == HWY_AVX3 || HWY_ARCH_ARM_A64 ? 32 : 16;
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector Splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vector Load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void Store(Vector vector, float* to) { hn::StoreU(vector, Floats(), to); }
HWY_INLINE float SumOf(Vector vector) { return hn::GetLane(hn::SumOfLanes(Floats(), vector)); }
HWY_INLINE float MaxOf(Vector vector) { return hn::GetLane(hn::MaxOfLanes(Floats(), vector)); }

// These two touch at most `count` floats, so that one loop serves a row's body and its tail.
HWY_INLINE Vector LoadUpTo(const float* from, int count, float padding = 0) {
  if (HWY_LIKELY(count >= kLanes)) return Load(from);
  float lanes[kLanes];
  Store(Splat(padding), lanes);
  std::copy_n(from, count, lanes);
  return Load(lanes);
}

HWY_INLINE void StoreUpTo(Vector vector, float* to, int count) {
  if (HWY_LIKELY(count >= kLanes)) return Store(vector, to);
  float lanes[kLanes];
  Store(vector, lanes);
  std::copy_n(lanes, count, to);
}

// Loads one vector of values and widens it to float32.
template <Encoding Stored>
HWY_INLINE Vector LoadWidened(const std::byte* from) {
  if constexpr (Stored == Encoding::kFloat32) {
    return Load(reinterpret_cast<const float*>(from));
  } else {
    using Narrow =
        std::conditional_t<Stored == Encoding::kBfloat16, hwy::bfloat16_t, hwy::float16_t>;
    const hn::Rebind<uint16_t, Floats> halves;
    const auto bits = hn::LoadU(halves, reinterpret_cast<const uint16_t*>(from));
    const Vector wide = hn::PromoteTo(Floats(), hn::BitCast(hn::Rebind<Narrow, Floats>(), bits));
    // Without F16C, Highway takes float16's infinities and NaN for numbers from 2^16 on.
    if constexpr (Stored == Encoding::kFloat16 && HWY_ARCH_X86 && HWY_TARGET >= HWY_SSSE3) {
      const auto special = hn::Ge(hn::Abs(wide), Splat(0x1p16F));
      return hn::Or(wide, hn::IfThenElseZero(special, Splat(kInfinity)));
    }
    return wide;
  }
}

// Unlike Highway's Exp, this keeps NaN, so that a broken model is noticed. It also gives zero
// before it reaches the subnormals, which some processors multiply very slowly.
HWY_INLINE Vector ExpOfNonPositive(Vector x) {
  const Vector cutoff = Splat(-64);
  return hn::IfThenElse(hn::Ge(x, cutoff), hn::Exp(Floats(), x),
                        hn::IfThenZeroElse(hn::Lt(x, cutoff), x));
}

// x / (1 + exp(-logit)), arranged so that the exponential cannot overflow.
HWY_INLINE Vector TimesSigmoid(Vector x, Vector logit) {
  const Vector small = ExpOfNonPositive(hn::Neg(hn::Abs(logit)));
  const Vector numerator = hn::IfThenElse(hn::Lt(logit, Splat(0)), hn::Mul(x, small), x);
  return hn::Div(numerator, hn::Add(Splat(1), small));
}

HWY_INLINE float Dot(const float* a, const float* b, int count) {
  // Several sums hide the latency of a multiply-add.
  constexpr int kSums = 4;
  Vector sums[kSums] = {Splat(0), Splat(0), Splat(0), Splat(0)};
  int index = 0;
  while (index + kSums * kLanes <= count) {
    CONCLAVE_UNROLL for (Vector& sum : sums) {
      sum = hn::MulAdd(Load(a + index), Load(b + index), sum);
      index += kLanes;
    }
  }
  Vector sum = hn::Add(hn::Add(sums[0], sums[1]), hn::Add(sums[2], sums[3]));
  for (; index < count; index += kLanes) {
    sum = hn::MulAdd(LoadUpTo(a + index, count - index), LoadUpTo(b + index, count - index), sum);
  }
  return SumOf(sum);
}

}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
