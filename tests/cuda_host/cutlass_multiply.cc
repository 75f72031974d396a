// The stand-in for kernels/cuda/libraries/cutlass_multiply.cu.

#include "kernels/cuda/libraries/cutlass_multiply.h"

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/products.h"
#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {
namespace {

// The tensor memory accelerator moves these, and needs 16 bytes of alignment.
void CheckMatrix(const char* name, const void* data, size_t rows, size_t row_bytes,
                 size_t stride_bytes) {
  if (stride_bytes % 16 != 0 || row_bytes % 16 != 0 || stride_bytes < row_bytes) {
    Violation("{} must have rows of whole 16 bytes: found {} bytes, {} apart", name, row_bytes,
              stride_bytes);
  }
  CheckAligned(name, data, 16);
  CheckAllocated(name, data, (rows - 1) * stride_bytes + row_bytes);
}

struct Operand {
  const char* name;
  const std::byte* data;
  size_t rows;
  const float* scales;  // only for FP8
  size_t rows_per_scale;
  bool is_misread = false;
};

std::vector<float> Load(const Operand& operand, bool is_float8, size_t inputs, size_t stride) {
  const size_t value_bytes = is_float8 ? 1 : 2;
  CheckMatrix(operand.name, operand.data, operand.rows, value_bytes * inputs, value_bytes * stride);
  if (!is_float8) {
    std::vector<float> values(operand.rows * inputs);
    for (size_t index = 0; index < values.size(); ++index) {
      values[index] = LoadOutput(operand.data, index / inputs * stride + index % inputs, false) *
                      (operand.is_misread ? 2.0F : 1.0F);
    }
    return values;
  }
  const size_t blocks = BlocksIn(inputs);
  const size_t scale_rows = (operand.rows - 1) / operand.rows_per_scale + 1;
  CheckAllocated("an operand's scales", operand.scales, sizeof(float) * scale_rows * blocks);
  return WidenBlocks(operand.data, operand.rows, inputs, stride, [&](size_t row, size_t block) {
    return operand.scales[(operand.is_misread ? 0 : row / operand.rows_per_scale) * blocks + block];
  });
}

void Solve(const cuda::GroupedProblems& problems, int index, Fault fault) {
  const cuda::ProblemShape shape = problems.shapes[index];
  if (shape.rows < 0 || shape.outputs <= 0 || shape.inputs <= 0 ||
      shape.inputs % kScaleBlock != 0) {
    Violation("a problem has whole blocks of inputs: found {} rows, {} to {}", shape.rows,
              shape.inputs, shape.outputs);
  }
  if (shape.rows == 0) return;
  const size_t rows = shape.rows;
  const size_t outputs = shape.outputs;
  const size_t inputs = shape.inputs;
  const size_t out_stride = problems.out_strides[index];
  void* out = problems.out[index];
  const size_t out_bytes = problems.has_float32_out ? sizeof(float) : sizeof(uint16_t);
  CheckMatrix("the output", out, rows, out_bytes * outputs, out_bytes * out_stride);
  Account(fault, rows * outputs * inputs);
  const auto load = [&](const Operand& operand) {
    return Load(operand, problems.is_float8, inputs, problems.in_strides[index]);
  };
  const std::vector<float> in = load({"the activations", problems.in[index], rows,
                                      problems.in_scales[index], /*rows_per_scale=*/1});
  const std::vector<float> weights =
      load({"the weights", problems.weights[index], outputs, problems.weight_scales[index],
            kScaleBlock, fault == Fault::kWrongScales});
  for (size_t row = 0; row < rows; ++row) {
    for (size_t output = 0; output < outputs; ++output) {
      StoreOutput(out, row * out_stride + output, problems.has_float32_out,
                  Dot(&in[row * inputs], &weights[output * inputs], inputs));
    }
  }
}

}  // namespace
}  // namespace conclave::kernels::cuda_host

const char* conclave::kernels::cuda::MultiplyWithCutlass(cudaStream_t stream, int multiprocessors,
                                                         Scratch workspace,
                                                         const GroupedProblems& problems) {
  using namespace cuda_host;  // NOLINT(google-build-using-namespace)
  if (!IsHopper()) Violation("CUTLASS's multiply is compiled only for sm_90a");
  if (problems.count < 1) Violation("a grouped multiply has at least one problem");
  const Fault fault = FaultOf("CONCLAVE_CUDA_HOST_CUTLASS_FAULT");
  if (fault == Fault::kError) return "Error Internal";
  const size_t descriptor_bytes = size_t{5} * 128 * multiprocessors;
  if (workspace.bytes < descriptor_bytes) return "it needs more workspace";
  CheckAligned("the workspace", workspace.data, 128);
  cudaMemsetAsync(workspace.data, kPoisonByte, descriptor_bytes, stream);
  Enqueue(stream, [=] {
    for (int index = 0; index < problems.count; ++index) Solve(problems, index, fault);
  });
  return nullptr;
}
