// A short causal convolution of each channel.
#include <algorithm>

#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/operations.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/recurrent/convolution.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

void ConvolveRow(Rows in, const Convolution& convolution, const LiveRow& row, float* out) {
  const int first_tap = convolution.FirstTap(row.position);
  const float* tokens[kMaxTaps];
  for (int tap = first_tap; tap < convolution.taps; ++tap) {
    tokens[tap] =
        FindToken(in, convolution.past, row.sequence, row.position - convolution.Reach(tap));
  }
  for (int index = 0; index < in.width; index += kLanes) {
    const int left = in.width - index;
    Vector sum = Splat(0);
    for (int tap = first_tap; tap < convolution.taps; ++tap) {
      const float* weights = convolution.weights + ptrdiff_t{tap} * in.width;
      sum = hn::MulAdd(LoadUpTo(weights + index, left), LoadUpTo(tokens[tap] + index, left), sum);
    }
    sum = TimesSigmoid(sum, sum);
    if (convolution.accumulates) sum = hn::Add(sum, LoadUpTo(out + index, left));
    StoreUpTo(sum, out + index, left);
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(ConvolveRow);

void CpuDevice::Convolve(Rows in, SequenceBatch batch, const Convolution& convolution, Rows out) {
  if (!convolution.accumulates) ZeroPadding(batch, out);
  ForEachLiveRow(pool_, batch, int64_t{2} * convolution.taps * in.width, [&](const LiveRow& row) {
    HWY_DYNAMIC_DISPATCH(ConvolveRow)(in, convolution, row, out.row(row.index));
    if (float* kept = FindFloats(convolution.past, row.sequence, row.position)) {
      std::copy_n(in.row(row.index), in.width, kept);
    }
  });
}

}  // namespace conclave::kernels::cpu
#endif
