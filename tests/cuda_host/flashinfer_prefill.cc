// The stand-in for kernels/cuda/libraries/flashinfer_prefill.cu.

#include "kernels/cuda/libraries/flashinfer_prefill.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/products.h"
#include "tests/cuda_host/stream.h"

namespace conclave::kernels::cuda_host {
namespace {

// The tensor memory accelerator moves these, and needs 16 bytes of alignment.
void CheckHeads(const char* name, const cuda::StridedHeads& heads, int rows, int count, int size) {
  if (heads.row_stride % 8 != 0 || heads.head_stride % 8 != 0 || heads.head_stride < size) {
    Violation("{} must have strides of whole 16 bytes: found {} and {} values", name,
              heads.row_stride, heads.head_stride);
  }
  CheckAligned(name, heads.data, 16);
  CheckAllocated(name, heads.data,
                 2 * ((rows - 1) * heads.row_stride + (count - 1) * heads.head_stride + size));
}

std::vector<float> Widened(const cuda::StridedHeads& heads, int rows, int head, int size) {
  std::vector<float> values;
  for (int row = 0; row < rows; ++row) {
    for (int channel = 0; channel < size; ++channel) {
      values.push_back(LoadOutput(
          heads.data, row * heads.row_stride + head * heads.head_stride + channel, false));
    }
  }
  return values;
}

void AttendWithHead(const cuda::DensePrefill& job, int head, Fault fault) {
  const int kv_head = head / (job.heads / job.kv_heads);
  const size_t key_size = job.key_size;
  const size_t value_size = job.value_size;
  const std::vector<float> queries = Widened(job.queries, job.rows, head, job.key_size);
  const std::vector<float> keys = Widened(job.keys, job.context, kv_head, job.key_size);
  const std::vector<float> values = Widened(job.values, job.context, kv_head, job.value_size);
  const float scale = fault == Fault::kWrongScales ? 2 * job.score_scale : job.score_scale;
  for (int row = 0; row < job.rows; ++row) {
    std::vector<float> scores(job.context - job.rows + row + 1);
    for (size_t seen = 0; seen < scores.size(); ++seen) {
      scores[seen] = scale * Dot(&queries[row * key_size], &keys[seen * key_size], key_size);
    }
    const float largest = std::ranges::max(scores);
    float total = 0;
    std::vector<float> sums(value_size);
    for (size_t seen = 0; seen < scores.size(); ++seen) {
      const float weight = std::exp(scores[seen] - largest);
      const float rounded = Bfloat16ToFloat(FloatToBfloat16(weight));
      total += weight;
      for (size_t channel = 0; channel < value_size; ++channel) {
        sums[channel] += rounded * values[seen * value_size + channel];
      }
    }
    for (size_t channel = 0; channel < value_size; ++channel) {
      StoreOutput(job.out.data, row * job.out.row_stride + head * job.out.head_stride + channel,
                  false, sums[channel] / total);
    }
    Account(fault, scores.size() * (key_size + value_size));
  }
}

}  // namespace
}  // namespace conclave::kernels::cuda_host

const char* conclave::kernels::cuda::PrefillWithFlashInfer(cudaStream_t stream,
                                                           const DensePrefill& prefill) {
  using namespace cuda_host;  // NOLINT(google-build-using-namespace)
  if (!IsHopper()) Violation("FlashInfer's prefill is compiled only for sm_90a");
  if (!FlashInferHasPrefill(prefill.key_size, prefill.value_size) || prefill.rows < 1 ||
      prefill.rows > prefill.context || prefill.heads % prefill.kv_heads != 0) {
    Violation("FlashInfer has no prefill for {} rows of {}, with {} heads over {} of size {}",
              prefill.rows, prefill.context, prefill.heads, prefill.kv_heads, prefill.key_size);
  }
  CheckHeads("the queries", prefill.queries, prefill.rows, prefill.heads, prefill.key_size);
  CheckHeads("the keys", prefill.keys, prefill.context, prefill.kv_heads, prefill.key_size);
  CheckHeads("the values", prefill.values, prefill.context, prefill.kv_heads, prefill.value_size);
  CheckHeads("the output", prefill.out, prefill.rows, prefill.heads, prefill.value_size);
  const Fault fault = FaultOf("CONCLAVE_CUDA_HOST_FLASHINFER_FAULT");
  if (fault == Fault::kError) return "invalid argument";
  Enqueue(stream, [=] {
    for (int head = 0; head < prefill.heads; ++head) AttendWithHead(prefill, head, fault);
  });
  return nullptr;
}
