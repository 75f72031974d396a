#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/progress_mark.h"

namespace conclave::kernels::cuda {
namespace {

__global__ void SetMarkKernel(volatile uint32_t* mark, uint32_t value) { *mark = value; }

}  // namespace

void SetProgressMark(cudaStream_t stream, uint32_t* mark, uint32_t value) {
  Launch(SetMarkKernel, {1, 1}, stream, mark, value);
}

}  // namespace conclave::kernels::cuda
