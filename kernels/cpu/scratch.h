// Working memory that only grows, so that a kernel seldom waits for the allocator.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <vector>

namespace conclave::kernels::cpu {

// No vector is longer than a cache line.
inline constexpr int kLineFloats = 16;

// The first `count` values of `storage`, whose contents are unspecified.
template <typename Value>
std::span<Value> Room(std::vector<Value>& storage, size_t count) {
  if (storage.size() < count) storage.resize(count);
  return {storage.data(), count};
}

// Likewise, from the start of a cache line.
inline float* AlignedRoom(std::vector<float>& storage, size_t count) {
  void* start = Room(storage, count + kLineFloats).data();
  size_t bytes = sizeof(float) * storage.size();
  return static_cast<float*>(
      std::align(sizeof(float) * kLineFloats, sizeof(float) * count, start, bytes));
}

}  // namespace conclave::kernels::cpu
