// The multiply on tensor cores, for dense layers and experts alike.
//
// Its reduction order depends on the number of columns alone. They are cut into segments; each
// segment is summed from zero, step by step; and the segments' sums are added in order. So the
// kernels agree bit for bit, whether a segment falls to a warp, a block or a turn of a loop.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

inline constexpr int kMaxFusedProjections = 4;
// Up to so many rows for each matrix, MultiplyStreamed is the fastest.
inline constexpr int kStreamedRows = 16;

// What a GatedMatrix does with its two products.
struct Gating {
  Activation activation = Activation::kSilu;
  float limit = 0;

  static constexpr Gating Of(const GatedMatrix& weight) {
    return {weight.activation, weight.limit};
  }
};

// What one launch computes.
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

  constexpr bool grouped() const { return groups.offsets != nullptr; }
  // How many matrices make one output.
  constexpr int factors() const { return gated ? 2 : 1; }
  constexpr bool has_many_rows() const {
    if (!grouped()) return rows > kStreamedRows;
    return int64_t{rows} + groups.absent_assignments > int64_t{kStreamedRows} * groups.experts;
  }
};

// Whether the rows can be read in whole runs of 8 floats, 16 bytes at a time.
inline bool HasAlignedRuns(Rows rows) {
  return rows.width % 8 == 0 && reinterpret_cast<uintptr_t>(rows.data) % 16 == 0;
}

// Takes any job.
void MultiplyStreamed(cudaStream_t stream, const MultiplyJob& job);
// Needs an input with aligned runs.
void MultiplyTiled(cudaStream_t stream, Scratch scratch, int multiprocessors,
                   const MultiplyJob& job);

void Embed(cudaStream_t stream, const Matrix& table, const int32_t* tokens, float scale, Rows out);

}  // namespace conclave::kernels::cuda
