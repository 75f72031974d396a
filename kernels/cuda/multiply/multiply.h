// The multiply on tensor cores, for dense layers and experts alike.
//
// Its reduction order depends on the number of columns alone. They are cut into segments; each
// segment is summed from zero, step by step; and the segments' sums are added in order. So the
// kernels agree bit for bit, whether a segment falls to a warp, a block or a turn of a loop.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/multiply/epilogue.h"
#include "kernels/cuda/runtime/scratch.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

inline constexpr int kMaxFusedProjections = 4;
// The rows that one tile of each kernel holds.
inline constexpr int kStreamedRows = 16;
inline constexpr int kTiledRows = 64;

// What a GatedMatrix does with its two products.
struct Gating {
  Activation activation = Activation::kSilu;
  float limit = 0;

  static constexpr Gating Of(const GatedMatrix& weight) {
    return {weight.activation, weight.limit};
  }
};

// Where the parts of rows lie, counted in values.
struct PartStrides {
  int64_t row = 0;
  int64_t part = 0;
};

// What one launch computes. Inputs and outputs are float32 or bfloat16, in any mix. An input is
// rounded to bfloat16, and is read much faster if it already is, in aligned rows of whole steps. An
// output is rounded once.
struct MultiplyJob {
  Rows in;
  int rows = 0;  // of the outputs; only a capacity if there are groups
  int projection_count = 1;
  Projection projections[kMaxFusedProjections];
  // Multiplies the only projection by activation(gate x).
  bool gated = false;
  Matrix gate;
  Gating gating;
  // With groups, the only projection and its gate come from one of these tables.
  ExpertGroups groups;
  const Matrix* table = nullptr;
  const GatedMatrix* gated_table = nullptr;
  // Unless this is 0, each row has so many parts, and table[part] is the only projection's weight.
  // `in` and its `out` then give the first part of the first row.
  int parts = 0;
  PartStrides in_strides;
  PartStrides out_strides;
  // Only for a dense job that is_streamed, and has rows.
  Epilogue epilogue;

  constexpr bool grouped() const { return groups.offsets != nullptr; }
  // How many matrices make one output.
  constexpr int factors() const { return gated ? 2 : 1; }
  // With groups, an expert's mean over all the ranks, as the host cannot read the real counts.
  constexpr bool has_more_rows_than(int limit) const {
    if (!grouped()) return rows > limit;
    return int64_t{rows} + groups.absent_assignments > int64_t{limit} * groups.experts;
  }
  // Whether it goes to the streamed kernel. No library takes such a job. Experts' rows scatter
  // about their mean, and at 12 one expert in ten already has its weights read twice.
  constexpr bool is_streamed() const { return !has_more_rows_than(grouped() ? 12 : kStreamedRows); }
};

// Whether the rows can be moved in whole runs of 8 values, 16 bytes at a time.
inline bool HasAlignedRuns(Rows rows) {
  return rows.width % 8 == 0 && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
}

inline bool IsAlignedBfloat16(Rows rows) {
  return rows.type == Encoding::kBfloat16 && HasAlignedRuns(rows);
}

// What the kernels need of their device.
struct MultiplyResources {
  int multiprocessors = 0;
  Scratch scratch;
  // One counter for each multiprocessor. They are zero before a launch, and again after it.
  unsigned* tickets = nullptr;
};

// Each is one launch.
void MultiplyStreamed(cudaStream_t stream, int multiprocessors, const MultiplyJob& job);
void MultiplyTiled(cudaStream_t stream, const MultiplyResources& resources, const MultiplyJob& job);

void Embed(cudaStream_t stream, const Matrix& table, const int32_t* tokens, float scale, Rows out);

}  // namespace conclave::kernels::cuda
