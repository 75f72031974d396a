#include "kernels/cuda/attention/cache_writing.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

__global__ void RotateAndStoreKernel(RotateAndStoreJob job) {
  if (WarpIndexInGrid() < job.heads()) RotateAndStoreHead(job, WarpIndexInGrid());
}

}  // namespace

void RotateAndStore(cudaStream_t stream, const RotateAndStoreJob& job) {
  Launch(RotateAndStoreKernel, WarpPerItem(job.heads()), stream, job);
}

}  // namespace conclave::kernels::cuda
