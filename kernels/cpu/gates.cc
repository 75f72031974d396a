// The operations of kernels/gate_operations.h.
#include <algorithm>
#include <cmath>

#include "kernels/cpu/operations.h"
#include "kernels/gate_math.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/gates.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vectors-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

float Mean(const float* values, int count) {
  Vector sum = Splat(0);
  for (int index = 0; index < count; index += kLanes) {
    sum = hn::Add(sum, LoadUpTo(values + index, count - index));
  }
  return SumOf(sum) / static_cast<float>(count);
}

// The head that starts at channel `first` of a row.
void NormAndGateHead(Rows in, const HeadNorm& norm, int row, int first, Rows out) {
  const int size = norm.head_size;
  const float* values = in.row(row) + first;
  const float mean = norm.kind == HeadNorm::Kind::kLayer ? Mean(values, size) : 0;
  const auto centred = [&](int index) HWY_ATTR {
    return hn::Sub(LoadUpTo(values + index, size - index, mean), Splat(mean));
  };
  float scale = 1;
  if (norm.kind != HeadNorm::Kind::kNone) {
    Vector squares = Splat(0);
    for (int index = 0; index < size; index += kLanes) {
      squares = hn::MulAdd(centred(index), centred(index), squares);
    }
    scale = NormScale(SumOf(squares), size, norm.norm.epsilon);
  }
  for (int index = 0; index < size; index += kLanes) {
    const int left = size - index;
    const int own = (norm.spans_row ? first : 0) + index;
    Vector value = hn::Mul(centred(index), Splat(scale));
    if (norm.norm.weight != nullptr) value = hn::Mul(value, LoadUpTo(norm.norm.weight + own, left));
    if (norm.bias != nullptr) value = hn::Add(value, LoadUpTo(norm.bias + own, left));
    if (norm.gates.data != nullptr) {
      const Vector gate = LoadUpTo(norm.gates.row(row) + first + index, left);
      if (norm.function == GateFunction::kSilu) value = hn::Mul(value, gate);
      value = TimesSigmoid(value, gate);
    }
    StoreUpTo(value, out.row(row) + first + index, left);
  }
}

void MapRun(float* values, int count, ValueMap map) {
  for (int index = 0; index < count; index += kLanes) {
    Vector value = LoadUpTo(values + index, count - index);
    if (map.kind == ValueMap::Kind::kSilu) {
      value = TimesSigmoid(value, value);
    } else if (map.kind == ValueMap::Kind::kTimes) {
      value = hn::Mul(value, Splat(*map.factor));
    } else {
      // Highway's tanh would turn NaN into a number.
      const Vector capped = hn::Tanh(Floats(), hn::Div(value, Splat(map.cap)));
      value = hn::IfThenElse(hn::Eq(value, value), hn::Mul(capped, Splat(map.cap)), value);
    }
    StoreUpTo(value, values + index, count - index);
  }
}

// To the stream that starts at channel `first` of a row.
void AddNgramValue(const NgramGate& gate, int row, int first, Rows streams, Rows added) {
  const int width = gate.values.width;
  float* stream = streams.row(row) + first;
  const float* key = gate.keys.row(row) + first;
  Vector product = Splat(0);
  for (int index = 0; index < width; index += kLanes) {
    const auto weighted = [&](const float* values, const float* weights) HWY_ATTR {
      return hn::Mul(LoadUpTo(values + index, width - index),
                     LoadUpTo(weights + first + index, width - index));
    };
    product =
        hn::MulAdd(weighted(stream, gate.stream_weights), weighted(key, gate.key_weights), product);
  }
  const NgramSums sums{Dot(stream, stream, width), Dot(key, key, width), SumOf(product)};
  const Vector share = Splat(sums.Share(width, gate.epsilon));
  for (int index = 0; index < width; index += kLanes) {
    const int left = width - index;
    const Vector gain = hn::Mul(share, LoadUpTo(gate.values.row(row) + index, left));
    StoreUpTo(hn::Add(LoadUpTo(stream + index, left), gain), stream + index, left);
    if (added.data != nullptr) StoreUpTo(gain, added.row(row) + first + index, left);
  }
}

void AverageGated(const GatedStreams& streams, int row, Rows out) {
  const Vector share =
      Splat(static_cast<float>(out.width) / static_cast<float>(streams.normed.width));
  for (int index = 0; index < out.width; index += kLanes) {
    const int left = out.width - index;
    Vector sum = Splat(0);
    for (int channel = index; channel < streams.normed.width; channel += out.width) {
      sum = hn::Add(sum, TimesSigmoid(LoadUpTo(streams.normed.row(row) + channel, left),
                                      LoadUpTo(streams.gates.row(row) + channel, left)));
    }
    StoreUpTo(hn::Mul(sum, share), out.row(row) + index, left);
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {

HWY_EXPORT(NormAndGateHead);
HWY_EXPORT(MapRun);
HWY_EXPORT(AddNgramValue);
HWY_EXPORT(AverageGated);

void CpuDevice::NormAndGate(Rows in, const HeadNorm& norm, Rows out) {
  const int heads = in.width / norm.head_size;
  pool_.ForEach(in.count * heads, int64_t{4} * norm.head_size, [&](int head) {
    HWY_DYNAMIC_DISPATCH(NormAndGateHead)(in, norm, head / heads, head % heads * norm.head_size,
                                          out);
  });
}

// A row of logits is long enough to share.
void CpuDevice::MapValues(Rows rows, ValueMap map) {
  constexpr int kRun = 8192;
  const int runs = DivideRoundingUp(rows.width, kRun);
  pool_.ForEach(rows.count * runs, int64_t{4} * std::min(rows.width, kRun), [&](int run) {
    const int first = run % runs * kRun;
    HWY_DYNAMIC_DISPATCH(MapRun)(rows.row(run / runs) + first, std::min(kRun, rows.width - first),
                                 map);
  });
}

void CpuDevice::GatherChannels(Runs from, RunCounts counts, ChannelSources channels, Runs to) {
  pool_.ForEach(counts.outer, int64_t{counts.inner} * counts.width, [&](int outer) {
    for (int inner = 0; inner < counts.inner; ++inner) {
      const float* source = from.floats() + outer * from.outer + inner * from.inner;
      float* target = to.floats() + outer * to.outer + inner * to.inner;
      for (int channel = 0; channel < counts.width; ++channel) {
        target[channel] = channels.ValueOf(source, channel);
      }
    }
  });
}

void CpuDevice::AddNgramValues(const NgramGate& gate, Rows streams, Rows added) {
  const int width = gate.values.width;
  const int count = streams.width / width;
  pool_.ForEach(streams.count * count, int64_t{5} * width, [&](int stream) {
    HWY_DYNAMIC_DISPATCH(AddNgramValue)(gate, stream / count, stream % count * width, streams,
                                        added);
  });
}

void CpuDevice::ReadGatedStreams(const GatedStreams& streams, Rows returns, Rows out) {
  pool_.ForEach(out.count, int64_t{4} * streams.normed.width, [&](int row) {
    HWY_DYNAMIC_DISPATCH(AverageGated)(streams, row, out);
    for (int index = 0; streams.injections.data != nullptr && index < returns.width; ++index) {
      returns.row(row)[index] =
          GatedReturn(streams.injections.row(row), streams.injections.width, index);
    }
  });
}

}  // namespace conclave::kernels::cpu
#endif
