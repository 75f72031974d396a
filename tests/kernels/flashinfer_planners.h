// FlashInfer's own planners, for a host compiler, and a step in the form that they take.
#pragma once

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <sstream>
#include <vector>

#include "kernels/cuda/trial/attention_jobs.h"

// The planners' header brings in device code, which a host compiler cannot read. One file of it is
// left out, and the other loses its volatile assembly.
// NOLINTBEGIN
#define volatile(...) ("")
#include <flashinfer/utils.cuh>
#undef volatile
#define FLASHINFER_POS_ENC_CUH_
namespace flashinfer {
enum class PosEncodingMode : uint8_t { kNone };
using std::max;
using std::min;
}  // namespace flashinfer
// NOLINTEND
#include <flashinfer/attention/scheduler.cuh>

namespace conclave::kernels::cuda {

struct PlannerInputs {
  explicit PlannerInputs(const std::vector<ChunkedStep::Part>& parts) {
    for (const ChunkedStep::Part& part : parts) {
      row_counts.push_back(part.rows);
      contexts.push_back(part.earlier + part.rows);
      first_rows.push_back(first_rows.back() + part.rows);
      first_pages.push_back(first_pages.back() +
                            DivideRoundingUp(contexts.back(), kPageTokenMultiple));
    }
  }

  std::vector<int32_t> first_rows{0};
  std::vector<int32_t> first_pages{0};
  std::vector<int32_t> row_counts;
  std::vector<int32_t> contexts;
};

}  // namespace conclave::kernels::cuda
