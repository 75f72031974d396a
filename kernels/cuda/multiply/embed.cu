#include "kernels/cuda/multiply/multiply.h"
#include "kernels/cuda/multiply/weight_decoders.h"
#include "kernels/cuda/runtime/launch.h"

namespace conclave::kernels::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void EmbedKernel(Matrix packed, const int32_t* tokens, float scale, Rows out) {
  const int column = static_cast<int>(blockIdx.y * kThreads + threadIdx.x);
  const WeightView table(packed);
  float value = 0;
  WithGeneralDecoder(table.format.encoding, [&](auto decoder) {
    value = decltype(decoder)::type::Value(table, tokens[blockIdx.x], min(column, out.width - 1));
  });
  if (column >= out.width) return;
  const int32_t* order = table.input_order;
  RowOf(out, blockIdx.x).Store(order != nullptr ? order[column] : column, scale * value);
}

}  // namespace

void Embed(cudaStream_t stream, const Matrix& table, const int32_t* tokens, float scale, Rows out) {
  Launch(EmbedKernel, {dim3(out.count, DivideRoundingUp(out.width, kThreads)), kThreads}, stream,
         table, tokens, scale, out);
}

}  // namespace conclave::kernels::cuda
