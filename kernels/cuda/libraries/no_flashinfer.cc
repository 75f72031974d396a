#include "kernels/cuda/libraries/flashinfer_gqa.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/libraries/flashinfer_prefill.h"

namespace conclave::kernels::cuda {

const char* PrefillWithFlashInfer(cudaStream_t /*stream*/, const DensePrefill& /*prefill*/) {
  return "this build is without FlashInfer";
}

const char* GqaWithFlashInfer(cudaStream_t /*stream*/, const PagedGqa& /*gqa*/) {
  return "this build is without FlashInfer";
}

const char* MlaWithFlashInfer(cudaStream_t /*stream*/, const PagedMla& /*mla*/) {
  return "this build is without FlashInfer";
}

}  // namespace conclave::kernels::cuda
