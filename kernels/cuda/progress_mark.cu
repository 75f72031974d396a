#include "kernels/cuda/launch.h"
#include "kernels/cuda/progress_mark.h"

namespace conclave::cuda {
namespace {

__global__ void SetMarkKernel(volatile uint32_t* mark, uint32_t value) { *mark = value; }

}  // namespace

void SetProgressMark(cudaStream_t stream, uint32_t* mark, uint32_t value) {
  Launch(SetMarkKernel, {1, 1}, stream, mark, value);
}

}  // namespace conclave::cuda
