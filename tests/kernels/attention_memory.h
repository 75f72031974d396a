#pragma once

#include <vector>

#include "kernels/cuda/attention/attention_memory.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

// With a scratch of `scratch_bytes`, which is full of NaN.
inline cuda::AttentionMemory MakeAttentionMemory(DeviceTest& test, size_t scratch_bytes) {
  constexpr int kMultiprocessors = 2;
  using Memory = cuda::AttentionMemory;
  return {{test.Allocate(scratch_bytes), scratch_bytes},
          kMultiprocessors,
          test.Allocate<float>(Memory::ParkedBytes(kMultiprocessors) / sizeof(float)),
          test.Upload(std::vector<uint32_t>(Memory::kTaskCounters))};
}

}  // namespace conclave::kernels
