// The heads are multiplied as if they were experts. In place, a head's rows would lie a power of
// two apart, and push each other out of the first-level cache.
#include <algorithm>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"

namespace conclave::kernels::cpu {

void CpuDevice::ProjectHeads(Rows in, const HeadMatrices& matrices, Rows out) {
  // So many values are staged at a time, unless one head has more.
  constexpr int64_t kStagedValues = 1 << 20;
  const int rows = in.count;
  if (rows == 0) return;
  const int64_t head_values = int64_t{rows} * (matrices.inputs + matrices.outputs);
  const auto band =
      static_cast<int>(std::clamp<int64_t>(kStagedValues / head_values, 1, matrices.heads));
  float* const staged = AlignedRoom(staged_heads_, band * head_values);
  const Rows sorted_in{staged, band * rows, matrices.inputs};
  const Rows sorted_out{sorted_in.row(sorted_in.count), sorted_in.count, matrices.outputs};
  std::vector<int32_t> offsets(band + 1);
  for (int head = 0; head <= band; ++head) offsets[head] = head * rows;

  const auto head_by_head = [&](Rows sorted) {
    return Runs{sorted.data, sorted.width, int64_t{rows} * sorted.width};
  };
  for (int first = 0; first < matrices.heads; first += band) {
    const int heads = std::min(band, matrices.heads - first);
    const auto from_first = [&](Rows whole) {
      const int head_size = whole.width / matrices.heads;
      return HeadsOf(whole, head_size, first * head_size);
    };
    CopyRuns(from_first(in), {rows, heads, matrices.inputs}, head_by_head(sorted_in));
    ProjectGroups(sorted_in, matrices.table + first, {.experts = heads, .offsets = offsets.data()},
                  sorted_out);
    CopyRuns(head_by_head(sorted_out), {rows, heads, matrices.outputs}, from_first(out));
  }
}

}  // namespace conclave::kernels::cpu
