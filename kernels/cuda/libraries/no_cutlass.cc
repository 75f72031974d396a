#include "kernels/cuda/libraries/cutlass_multiply.h"

namespace conclave::kernels::cuda {

const char* MultiplyWithCutlass(cudaStream_t /*stream*/, int /*multiprocessors*/,
                                Scratch /*workspace*/, const GroupedProblems& /*problems*/) {
  return "this build is without CUTLASS";
}

}  // namespace conclave::kernels::cuda
