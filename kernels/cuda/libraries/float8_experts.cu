#include <algorithm>
#include <string>

#include "kernels/cuda/libraries/cutlass_multiply.h"
#include "kernels/cuda/libraries/float8_experts.h"
#include "kernels/cuda/libraries/float8_operands.h"
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {
namespace {

// Slices are multiples of this many slots, which keeps their operands aligned.
constexpr int kSliceMultiple = 64;

// Where a job's operands are staged, and the slots that they now stand for.
struct Slice {
  int first = 0;
  int count = 0;
  Float8Problems problems;     // [factor][expert]
  std::byte* codes = nullptr;  // [count, inputs]
  float* scales = nullptr;     // [count, blocks of inputs]
  float* products = nullptr;   // [count][factor][output], if there is a gate
};

constexpr int InputBlocks(const MultiplyJob& job) { return job.in.width / kScaleBlock; }

// The first slice. Its count is 0 if there is no room.
Slice PlanSlices(const MultiplyJob& job, ScratchCutter staging, Scratch products) {
  const int count = job.factors() * job.groups.experts;
  Slice slice{.problems = {.count = count,
                           .shapes = staging.Take<ProblemShape>(count),
                           .in = staging.Take<const std::byte*>(count),
                           .in_scales = staging.Take<const float*>(count),
                           .weights = staging.Take<const std::byte*>(count),
                           .weight_scales = staging.Take<const float*>(count),
                           .out = staging.Take<void*>(count),
                           .code_strides = staging.Take<int64_t>(count),
                           .out_strides = staging.Take<int64_t>(count),
                           .has_float32_out =
                               job.gated || job.projections[0].out.type == Encoding::kFloat32},
              .products = reinterpret_cast<float*>(products.data)};
  size_t slots = staging.bytes_left() / (job.in.width + sizeof(float) * InputBlocks(job));
  if (job.gated) {
    slots = std::min(slots, products.bytes / (2 * sizeof(float) * job.projections[0].out.width));
  }
  slice.count = static_cast<int>(slots / kSliceMultiple * kSliceMultiple);
  slice.codes = staging.Take<std::byte>(int64_t{slice.count} * job.in.width);
  slice.scales = staging.Take<float>(int64_t{slice.count} * InputBlocks(job));
  return slice;
}

// A thread takes one factor of one expert.
__global__ void DescribeProblemsKernel(MultiplyJob job, Slice slice) {
  const int problem = WarpIndexInGrid() * kLanes + LaneIndex();
  if (problem >= slice.problems.count) return;
  const int expert = problem % job.groups.experts;
  const bool is_gate = problem >= job.groups.experts;
  const int first = max(job.groups.offsets[expert], slice.first);
  const int rows = max(0, min(job.groups.offsets[expert + 1], slice.first + slice.count) - first);
  const Rows out = job.projections[0].out;
  const Float8Problems& problems = slice.problems;
  problems.shapes[problem] = {rows, out.width, job.in.width};
  if (rows == 0) return;

  const Matrix weight = !job.gated ? job.table[expert]
                        : is_gate  ? job.gated_table[expert].gate
                                   : job.gated_table[expert].up;
  const int64_t in_slice = first - slice.first;
  problems.in[problem] = slice.codes + in_slice * job.in.width;
  problems.in_scales[problem] = slice.scales + in_slice * InputBlocks(job);
  problems.weights[problem] = weight.data;
  problems.weight_scales[problem] =
      reinterpret_cast<const float*>(weight.data + SectionsOf(weight.format).block_scales);
  problems.out[problem] = job.gated
                              ? slice.products + (2 * in_slice + (is_gate ? 1 : 0)) * out.width
                              : RowOf(out, first).data;
  problems.code_strides[problem] = job.in.width;
  problems.out_strides[problem] = int64_t{job.factors()} * out.width;
}

// The slot must be in use.
__device__ int ExpertOf(const ExpertGroups& groups, int slot) {
  int ended = 0;
  for (int expert = LaneIndex(); expert < groups.experts; expert += kLanes) {
    ended += __ldg(groups.offsets + expert + 1) <= slot ? 1 : 0;
  }
  return WarpReduce(ended, Sum());
}

// A warp takes a slot.
__global__ void ApplyExpertGatesKernel(MultiplyJob job, Slice slice) {
  const int index = WarpIndexInGrid();
  const int slot = slice.first + index;
  if (index >= slice.count || slot >= __ldg(job.groups.offsets + job.groups.experts)) return;
  const Gating gating = Gating::Of(job.gated_table[ExpertOf(job.groups, slot)]);
  const Rows out = job.projections[0].out;
  const auto* ups =
      reinterpret_cast<const float4*>(slice.products + int64_t{index} * 2 * out.width);
  const float4* gates = ups + out.width / 4;
  const Values row = RowOf(out, slot);
  for (ptrdiff_t run = LaneIndex(); run < out.width / 4; run += kLanes) {
    const float4 gate = gates[run];
    const float4 up = ups[run];
    row.StorePair(2 * run, {ApplyGate(gating, gate.x, up.x), ApplyGate(gating, gate.y, up.y)});
    row.StorePair(2 * run + 1, {ApplyGate(gating, gate.z, up.z), ApplyGate(gating, gate.w, up.w)});
  }
}

}  // namespace

absl::StatusOr<bool> MultiplyFloat8Experts(cudaStream_t stream, int multiprocessors,
                                           Scratch staging, Scratch products,
                                           const MultiplyJob& job) {
  ScratchCutter cutter(staging);
  const Scratch workspace{cutter.Take<std::byte>(kCutlassWorkspaceBytes), kCutlassWorkspaceBytes};
  Slice slice = PlanSlices(job, cutter, products);
  if (slice.count == 0) return false;
  for (; slice.first < job.rows; slice.first += slice.count) {
    slice.count = std::min(slice.count, job.rows - slice.first);
    Quantize(stream, {.in = job.in,
                      .first = slice.first,
                      .count = slice.count,
                      .end = job.groups.offsets + job.groups.experts,
                      .source_rows = job.gated ? job.groups.source_rows : nullptr,
                      .codes = slice.codes,
                      .scales = {slice.scales, InputBlocks(job), 1}});
    Launch(DescribeProblemsKernel, WarpPerItem(DivideRoundingUp(slice.problems.count, kLanes)),
           stream, job, slice);
    if (const char* error =
            MultiplyWithCutlass(stream, multiprocessors, workspace, slice.problems)) {
      return absl::InternalError(std::string("CUTLASS cannot multiply: ") + error);
    }
    if (job.gated) Launch(ApplyExpertGatesKernel, WarpPerItem(slice.count), stream, job, slice);
  }
  return true;
}

}  // namespace conclave::kernels::cuda
