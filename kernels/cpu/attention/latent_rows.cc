#include "kernels/cpu/attention/latent_rows.h"

#include <algorithm>
#include <cmath>

#include "base/narrow_float.h"
#include "kernels/cache_scales.h"
#include "kernels/cpu/operations.h"
#include "kernels/microscaled_row.h"

namespace conclave::kernels::cpu {
namespace {

template <auto Narrow>
void WriteHalves(const float* values, int count, std::byte* to) {
  std::transform(values, values + count, reinterpret_cast<uint16_t*>(to), Narrow);
}

// Returns the scale. A NaN goes into it, since reading does not look for NaN among the codes.
float WriteCodes(std::span<const float> values, std::byte* to) {
  float largest = 0;
  for (const float value : values) {
    largest = std::isnan(value) ? value : std::max(largest, std::fabs(value));
  }
  const float scale = LatentScale(largest);
  for (const float value : values) *to++ = std::byte{FloatToFloat8(value / scale)};
  return scale;
}

void WriteFloat8Row(const float* values, LatentRowFormat format, std::byte* row) {
  const Float8RowLayout layout(format);
  auto* scales = reinterpret_cast<float*>(row);
  for (int first = 0; first < layout.narrow_channels; first += kLatentScaleChannels) {
    const int end = std::min(first + kLatentScaleChannels, layout.narrow_channels);
    *scales++ = WriteCodes({values + first, values + end}, row + layout.codes_offset + first);
  }
  WriteHalves<FloatToBfloat16>(values + layout.narrow_channels, format.wide_channels,
                               row + layout.wide_offset);
}

}  // namespace

void WriteLatent(const float* values, LatentRowFormat format, std::byte* row) {
  if (format.is_microscaled()) {
    for (int group = 0; group < format.groups(); ++group) {
      MicroscaledRow(format).WriteGroup(values, group, row);
    }
    return;
  }
  switch (format.encoding) {
    case Encoding::kFloat8:
      return WriteFloat8Row(values, format, row);
    case Encoding::kBfloat16:
      return WriteHalves<FloatToBfloat16>(values, format.width, row);
    case Encoding::kFloat16:
      return WriteHalves<FloatToFloat16>(values, format.width, row);
    default:
      std::copy_n(values, format.width, reinterpret_cast<float*>(row));
  }
}

void CpuDevice::StoreLatents(Rows rows, SequenceBatch batch, const LatentCache& cache) {
  ForEachLiveRow(pool_, batch, int64_t{8} * rows.width, [&](const LiveRow& row) {
    std::byte* to = FindLatent(cache, row.sequence, row.position);
    if (to != nullptr) WriteLatent(rows.row(row.index), cache.format, to);
  });
}

void CpuDevice::EncodeLatents(Rows rows, LatentRowFormat format, std::byte* out) {
  pool_.ForEach(rows.count, int64_t{8} * rows.width,
                [&](int row) { WriteLatent(rows.row(row), format, out + row * format.bytes()); });
}

}  // namespace conclave::kernels::cpu
