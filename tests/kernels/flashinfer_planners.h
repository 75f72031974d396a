// FlashInfer's own planners, for a host compiler.
#pragma once

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <sstream>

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
