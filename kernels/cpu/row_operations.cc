// Operations that make one pass over each row.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/row_operations.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

Vector NormScale(const float* in, int width, Norm norm) {
  Vector squares = Splat(0);
  for (int index = 0; index < width; index += kLanes) {
    const Vector value = LoadUpTo(in + index, width - index);
    squares = hn::MulAdd(value, value, squares);
  }
  return Splat(1 / std::sqrt(SumOf(squares) / static_cast<float>(width) + norm.epsilon));
}

// `out` may be `in`.
void Normalize(const float* in, int width, Norm norm, float* out) {
  const Vector scale = NormScale(in, width, norm);
  for (int index = 0; index < width; index += kLanes) {
    const int left = width - index;
    Vector scaled = hn::Mul(LoadUpTo(in + index, left), scale);
    if (norm.weight != nullptr) scaled = hn::Mul(scaled, LoadUpTo(norm.weight + index, left));
    StoreUpTo(scaled, out + index, left);
  }
}

void AddNormalized(const float* in, int width, Norm norm, float* out) {
  const Vector scale = NormScale(in, width, norm);
  for (int index = 0; index < width; index += kLanes) {
    const int left = width - index;
    const Vector scaled = hn::Mul(LoadUpTo(in + index, left), scale);
    const Vector weight = LoadUpTo(norm.weight + index, left);
    StoreUpTo(hn::MulAdd(scaled, weight, LoadUpTo(out + index, left)), out + index, left);
  }
}

// The compiler vectorises this for each instruction set. `direction` is 1 or -1.
void RotateInterleaved(float* head, const float* factors, int pairs, float direction) {
  for (ptrdiff_t pair = 0; pair < pairs; ++pair) {
    const float cosine = factors[pair];
    const float sine = direction * factors[pairs + pair];
    const float first = head[2 * pair];
    const float second = head[2 * pair + 1];
    head[2 * pair] = first * cosine - second * sine;
    head[2 * pair + 1] = first * sine + second * cosine;
  }
}

void RotateHalves(float* head, const float* factors, int pairs, float direction) {
  for (int index = 0; index < pairs; index += kLanes) {
    const int left = pairs - index;
    const Vector cosine = LoadUpTo(factors + index, left);
    const Vector sine = hn::Mul(Splat(direction), LoadUpTo(factors + pairs + index, left));
    const Vector first = LoadUpTo(head + index, left);
    const Vector second = LoadUpTo(head + pairs + index, left);
    StoreUpTo(hn::NegMulAdd(second, sine, hn::Mul(first, cosine)), head + index, left);
    StoreUpTo(hn::MulAdd(first, sine, hn::Mul(second, cosine)), head + pairs + index, left);
  }
}

void CombineRow(Rows outputs, std::span<const int32_t> slots, const float* weights, float scale,
                float* out) {
  for (int index = 0; index < outputs.width; index += kLanes) {
    const int left = outputs.width - index;
    Vector sum = Splat(0);
    for (size_t choice = 0; choice < slots.size(); ++choice) {
      if (slots[choice] == kElsewhere) continue;
      const Vector output = LoadUpTo(outputs.row(slots[choice]) + index, left);
      sum = hn::MulAdd(Splat(weights[choice]), output, sum);
    }
    StoreUpTo(hn::MulAdd(Splat(scale), sum, LoadUpTo(out + index, left)), out + index, left);
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(Normalize);
HWY_EXPORT(AddNormalized);
HWY_EXPORT(RotateInterleaved);
HWY_EXPORT(RotateHalves);
HWY_EXPORT(CombineRow);

namespace {

auto Rotator(RotaryPairing pairing) {
  return pairing == RotaryPairing::kHalves ? HWY_DYNAMIC_DISPATCH(RotateHalves)
                                           : HWY_DYNAMIC_DISPATCH(RotateInterleaved);
}

}  // namespace

void FillRotaryFactors(int position, const float* inverse_frequencies, float scale,
                       std::span<float> factors) {
  const size_t pairs = factors.size() / 2;
  for (size_t pair = 0; pair < pairs; ++pair) {
    const float angle = static_cast<float>(position) * inverse_frequencies[pair];
    factors[pair] = scale * std::cos(angle);
    factors[pairs + pair] = scale * std::sin(angle);
  }
}

void NormAndRotateHead(float* head, const TailRotation& rotation, std::span<const float> factors) {
  if (rotation.normed_channels > 0) {
    HWY_DYNAMIC_DISPATCH(Normalize)(head, rotation.normed_channels, rotation.norm, head);
  }
  const int pairs = static_cast<int>(factors.size()) / 2;
  Rotator(rotation.pairing)(head + rotation.head_size - 2 * pairs, factors.data(), pairs,
                            rotation.is_inverse ? -1 : 1);
}

void CpuDevice::CopyRuns(Runs from, RunCounts counts, Runs to) {
  pool_.ForEach(counts.outer, int64_t{counts.inner} * counts.width, [&](int outer) {
    for (int inner = 0; inner < counts.inner; ++inner) {
      std::copy_n(from.floats() + outer * from.outer + inner * from.inner, counts.width,
                  to.floats() + outer * to.outer + inner * to.inner);
    }
  });
}

void CpuDevice::GatherRows(Rows in, const int32_t* indices, Rows out) {
  pool_.ForEach(out.count, out.width,
                [&](int row) { std::copy_n(in.row(indices[row]), out.width, out.row(row)); });
}

void CpuDevice::RmsNorm(Rows in, Norm norm, Rows out) {
  pool_.ForEach(in.count, in.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(Normalize)(in.row(row), in.width, norm, out.row(row));
  });
}

void CpuDevice::AddRmsNorm(Rows in, Norm norm, Rows out) {
  pool_.ForEach(in.count, in.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(AddNormalized)(in.row(row), in.width, norm, out.row(row));
  });
}

void CpuDevice::RotaryFactors(const int32_t* positions, const float* inverse_frequencies,
                              float scale, Rows out) {
  pool_.ForEach(out.count, int64_t{16} * out.width, [&](int row) {
    FillRotaryFactors(positions[row], inverse_frequencies, scale, {out.row(row), out.row(row + 1)});
  });
}

void CpuDevice::NormAndRotate(Rows heads, int head_size, Norm norm, Rows factors,
                              RotaryPairing pairing) {
  const auto rotate = Rotator(pairing);
  pool_.ForEach(heads.count, heads.width, [&](int row) {
    for (float* head = heads.row(row); head < heads.row(row + 1); head += head_size) {
      if (norm.weight != nullptr) HWY_DYNAMIC_DISPATCH(Normalize)(head, head_size, norm, head);
      rotate(head, factors.row(row), factors.width / 2, 1);
    }
  });
}

void CpuDevice::NormAndRotateTail(Rows heads, TailRotation rotation, Rows factors) {
  pool_.ForEach(heads.count, heads.width, [&](int row) {
    for (float* head = heads.row(row); head < heads.row(row + 1); head += rotation.head_size) {
      NormAndRotateHead(head, rotation, {factors.row(row), factors.row(row + 1)});
    }
  });
}

void CpuDevice::CombineExperts(Rows outputs, const int32_t* slots, Routing routing, float scale,
                               Rows out) {
  const auto combine_row = HWY_DYNAMIC_DISPATCH(CombineRow);
  pool_.ForEach(out.count, int64_t{routing.per_row} * out.width, [&](int row) {
    const int first = row * routing.per_row;
    combine_row(outputs, std::span(slots + first, routing.per_row), routing.weights + first, scale,
                out.row(row));
  });
}

}  // namespace conclave::kernels::cpu
#endif
