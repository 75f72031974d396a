#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/progress_mark.h"

namespace conclave::kernels::cuda {
namespace {

__global__ void SetMarkKernel(ProgressMark mark) { *mark.word = mark.value; }

}  // namespace

void SetProgressMark(cudaStream_t stream, ProgressMark mark) {
  Launch(SetMarkKernel, {1, 1}, stream, mark);
}

}  // namespace conclave::kernels::cuda
