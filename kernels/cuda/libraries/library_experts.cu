#include <algorithm>
#include <string>

#include "kernels/cuda/libraries/cutlass_multiply.h"
#include "kernels/cuda/libraries/library_experts.h"
#include "kernels/cuda/libraries/library_uses.h"
#include "kernels/cuda/libraries/staged_rows.h"
#include "kernels/cuda/libraries/widened_weights.h"
#include "kernels/cuda/multiply/multiply_arithmetic.h"
#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {
namespace {

// The room for slots is a multiple of this, which keeps their operands aligned.
constexpr int kSlotMultiple = 64;

// A round takes the next slots, for as long as there is room for them and for their experts.
struct Round {
  int most_slots = 0;
  int most_experts = 0;
  int32_t* bounds = nullptr;  // its first slot, and its end
  GroupedProblems problems;   // [factor][the round's expert]
  std::byte* rows = nullptr;  // [most_slots, inputs]
  float* scales = nullptr;    // [most_slots, blocks of inputs], for FP8
  float* products = nullptr;  // [most_slots][factor][output], if there is a gate
  Widening widening;          // it has no sources if the weights are read where they lie

  // All but the last fill the room for slots, or else finish most_experts.
  constexpr int CountFor(const MultiplyJob& job) const {
    return DivideRoundingUp(job.rows, most_slots) +
           DivideRoundingUp(job.groups.held.count, most_experts) - 1;
  }
};

constexpr int InputBlocks(const MultiplyJob& job) { return job.in.width / kScaleBlock; }
constexpr int64_t RowBytes(const MultiplyJob& job, const GroupedProblems& problems) {
  return int64_t{job.in.width} * (problems.is_float8 ? 1 : 2);
}

// Its room for slots or for experts is 0 if the staging is too small.
Round LayOutRound(const MultiplyJob& job, ScratchCutter cutter, const ExpertStaging& staging) {
  const Rows out = job.projections[0].out;
  const ExpertFormat format = job.groups.held.format;
  const bool is_float8 = MultipliesInFloat8(format);
  Round round{.most_experts = job.groups.held.count,
              .bounds = cutter.Take<int32_t>(2),
              .products = reinterpret_cast<float*>(staging.products.data)};
  if (IsWidened(format)) {
    Widening& widening = round.widening;
    widening = {.to = staging.weights.data,
                .rows = out.width,
                .columns = job.in.width,
                .is_float8 = is_float8};
    round.most_experts = static_cast<int>(std::min<size_t>(
        round.most_experts, staging.weights.bytes / (job.factors() * widening.matrix_bytes())));
    widening.count = job.factors() * round.most_experts;
    widening.sources = cutter.Take<Matrix>(widening.count);
  }
  const int count = job.factors() * round.most_experts;
  round.problems = {.count = count,
                    .is_float8 = is_float8,
                    .shapes = cutter.Take<ProblemShape>(count),
                    .in = cutter.Take<const std::byte*>(count),
                    .in_scales = cutter.Take<const float*>(count),
                    .weights = cutter.Take<const std::byte*>(count),
                    .weight_scales = cutter.Take<const float*>(count),
                    .out = cutter.Take<void*>(count),
                    .in_strides = cutter.Take<int64_t>(count),
                    .out_strides = cutter.Take<int64_t>(count),
                    .has_float32_out = job.gated || out.type == Encoding::kFloat32};
  const int scales = is_float8 ? InputBlocks(job) : 0;
  size_t slots = cutter.bytes_left() / (RowBytes(job, round.problems) + sizeof(float) * scales);
  if (job.gated) slots = std::min(slots, staging.products.bytes / (2 * sizeof(float) * out.width));
  round.most_slots = std::min(static_cast<int>(slots / kSlotMultiple * kSlotMultiple), job.rows);
  round.rows = cutter.Take<std::byte>(round.most_slots * RowBytes(job, round.problems));
  round.scales = cutter.Take<float>(int64_t{round.most_slots} * scales);
  return round;
}

// Some of an expert's slots.
struct Share {
  int expert;
  int first;
  int rows;
};

__device__ void Describe(const MultiplyJob& job, const Round& round, int first_of_round,
                         Share share, int place, int factor) {
  const Rows out = job.projections[0].out;
  const GroupedProblems& problems = round.problems;
  const int problem = factor * round.most_experts + place;
  const Matrix& weight = !job.gated    ? job.table[share.expert]
                         : factor == 1 ? job.gated_table[share.expert].gate
                                       : job.gated_table[share.expert].up;
  const int64_t in_round = share.first - first_of_round;
  problems.shapes[problem] = {share.rows, out.width, job.in.width};
  problems.in[problem] = round.rows + in_round * RowBytes(job, problems);
  problems.in_scales[problem] = round.scales + in_round * InputBlocks(job);
  if (round.widening.sources != nullptr) {
    round.widening.sources[problem] = weight;
    problems.weights[problem] = round.widening.values(problem);
    problems.weight_scales[problem] = round.widening.scales(problem);
  } else {
    problems.weights[problem] = weight.data;
    if (problems.is_float8) {
      problems.weight_scales[problem] =
          reinterpret_cast<const float*>(weight.data + SectionsOf(weight.format).block_scales);
    }
  }
  problems.out[problem] = job.gated ? round.products + (2 * in_round + factor) * out.width
                                    : RowOf(out, share.first).data;
  problems.in_strides[problem] = job.in.width;
  problems.out_strides[problem] = int64_t{job.factors()} * out.width;
}

// One block, in which a thread takes an expert.
__global__ void PlanRoundKernel(MultiplyJob job, Round round, bool is_first) {
  const ExpertGroups& groups = job.groups;
  const int begin = is_first ? 0 : round.bounds[1];
  int end = begin;
  int experts = 0;
  for (int first = 0; first < groups.experts; first += ThreadCount()) {
    Share share{first + ThreadIndex(), 0, 0};
    if (share.expert < groups.experts) {
      share.first = max(groups.offsets[share.expert], begin);
      share.rows = min(groups.offsets[share.expert + 1], begin + round.most_slots) - share.first;
    }
    const int takes_part = share.rows > 0 ? 1 : 0;
    const int place = experts + BlockRunningSum(takes_part) - 1;
    if (takes_part == 1 && place < round.most_experts) {
      end = share.first + share.rows;
      for (int factor = 0; factor < job.factors(); ++factor) {
        Describe(job, round, begin, share, place, factor);
      }
    }
    experts += BlockReduce(takes_part, Sum());
  }
  for (int problem = ThreadIndex(); problem < round.problems.count; problem += ThreadCount()) {
    if (problem % round.most_experts < experts) continue;
    round.problems.shapes[problem] = {0, job.projections[0].out.width, job.in.width};
    if (round.widening.sources != nullptr) round.widening.sources[problem].data = nullptr;
  }
  end = BlockReduce(end, Largest());
  __syncthreads();
  if (ThreadIndex() != 0) return;
  round.bounds[0] = begin;
  round.bounds[1] = end;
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
__global__ void ApplyExpertGatesKernel(MultiplyJob job, Round round) {
  const int index = WarpIndexInGrid();
  const int slot = __ldg(round.bounds) + index;
  if (slot >= __ldg(round.bounds + 1)) return;
  const Gating gating = Gating::Of(job.gated_table[ExpertOf(job.groups, slot)]);
  const Rows out = job.projections[0].out;
  const auto* ups =
      reinterpret_cast<const float4*>(round.products + int64_t{index} * 2 * out.width);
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

absl::StatusOr<bool> MultiplyExperts(cudaStream_t stream, int multiprocessors,
                                     const ExpertStaging& staging, const MultiplyJob& job) {
  ScratchCutter cutter(staging.rows);
  const Scratch workspace{cutter.Take<std::byte>(kCutlassWorkspaceBytes), kCutlassWorkspaceBytes};
  const Round round = LayOutRound(job, cutter, staging);
  if (round.most_slots == 0 || round.most_experts == 0) return false;
  const RowsToStage rows{.in = job.in,
                         .count = round.most_slots,
                         .bounds = round.bounds,
                         .source_rows = job.gated ? job.groups.source_rows : nullptr};
  for (int index = 0; index < round.CountFor(job); ++index) {
    Launch(PlanRoundKernel, {dim3(1), dim3(ThreadsFor(job.groups.experts, 256)), kCollectiveBytes},
           stream, job, round, index == 0);
    if (round.widening.sources != nullptr) Widen(stream, round.widening);
    if (round.problems.is_float8) {
      StageAsFloat8(stream, rows, round.rows, {round.scales, InputBlocks(job), 1});
    } else {
      StageAsBfloat16(stream, rows, round.rows);
    }
    if (const char* error =
            MultiplyWithCutlass(stream, multiprocessors, workspace, round.problems)) {
      return absl::InternalError(std::string("CUTLASS cannot multiply: ") + error);
    }
    if (job.gated) {
      Launch(ApplyExpertGatesKernel, WarpPerItem(round.most_slots), stream, job, round);
    }
  }
  return true;
}

}  // namespace conclave::kernels::cuda
