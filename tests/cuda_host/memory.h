// Device memory and pinned host memory. Every allocation starts as poison, lies between margins
// that AddressSanitizer guards, and stays guarded after it is freed.
#pragma once

#include <cstddef>
#include <string_view>

namespace conclave::kernels::cuda_host {

// Repeated, this is a NaN in every float format and -1 in every signed integer.
inline constexpr int kPoisonByte = 0xff;

enum class MemoryKind { kPageable, kPinned, kDevice };

MemoryKind KindOf(const void* address);
inline bool IsGlobalMemory(const void* address) { return KindOf(address) != MemoryKind::kPageable; }

// Null if the device, or the harness, has too little left. `kind` is not kPageable.
void* Allocate(MemoryKind kind, size_t bytes, int device);
void Free(MemoryKind kind, void* address);
size_t AllocatedDeviceBytes(int device);

// The books of cudaHostRegister. They refuse ranges that overlap, and starts that are unknown.
bool Register(const void* address, size_t bytes);
bool IsRegistered(const void* address);
bool Unregister(const void* address);

// Fails unless the bytes lie within one live allocation of device or pinned memory.
void CheckAllocated(std::string_view what, const void* address, size_t bytes);

// A thread may touch device memory only while it has one of these, as a stream does while it works.
// They do not nest.
class DeviceAccess {
 public:
  DeviceAccess();
  ~DeviceAccess();
  DeviceAccess(const DeviceAccess&) = delete;
  DeviceAccess& operator=(const DeviceAccess&) = delete;
};

// Address space whose pages cost nothing until they are touched.
std::byte* Reserve(size_t bytes, int protection);

}  // namespace conclave::kernels::cuda_host
