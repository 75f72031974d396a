// The runtime's calls that allocate, copy and fill memory.

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/stream.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

cudaError_t AllocateFor(std::string_view call, MemoryKind kind, void** address, size_t bytes) {
  CheckNoCapture(call);
  *address = bytes == 0 ? nullptr : Allocate(kind, bytes, CurrentDevice());
  return *address != nullptr || bytes == 0 ? cudaSuccess : Fail(cudaErrorMemoryAllocation);
}

// As on a GPU, freeing waits for the device.
cudaError_t FreeFor(std::string_view call, MemoryKind kind, void* address) {
  CheckNoCapture(call);
  if (address == nullptr) return cudaSuccess;
  cudaDeviceSynchronize();
  Free(kind, address);
  return cudaSuccess;
}

// `height` rows of `width` bytes.
struct Copy {
  std::byte* to;
  size_t to_pitch;
  const std::byte* from;
  size_t from_pitch;
  size_t width;
  size_t height;

  size_t Extent(size_t pitch) const { return (height - 1) * pitch + width; }

  // AddressSanitizer's memcpy also reports an overlap.
  void operator()() const {
    for (size_t row = 0; row < height; ++row) {
      std::memcpy(to + row * to_pitch, from + row * from_pitch, width);
    }
  }
};

void CheckCopy(const Copy& copy, cudaMemcpyKind kind) {
  const bool from_device = KindOf(copy.from) == MemoryKind::kDevice;
  const bool to_device = KindOf(copy.to) == MemoryKind::kDevice;
  constexpr cudaMemcpyKind kKinds[2][2] = {{cudaMemcpyHostToHost, cudaMemcpyHostToDevice},
                                           {cudaMemcpyDeviceToHost, cudaMemcpyDeviceToDevice}};
  if (kind != cudaMemcpyDefault && kind != kKinds[from_device][to_device]) {
    Violation("a copy's kind must match its pointers: they are {} to {}",
              from_device ? "device" : "host", to_device ? "device" : "host");
  }
  if (copy.width > std::min(copy.to_pitch, copy.from_pitch)) {
    Violation("a copy's width cannot exceed its pitches: found {}", copy.width);
  }
  if (IsGlobalMemory(copy.from)) {
    CheckAllocated("a copy's source", copy.from, copy.Extent(copy.from_pitch));
  }
  if (IsGlobalMemory(copy.to)) {
    CheckAllocated("a copy's destination", copy.to, copy.Extent(copy.to_pitch));
  }
}

// The runtime is done with pageable memory when the call returns.
void QueuePageableCopy(const Copy& copy, cudaStream_t stream) {
  if (IsCapturing(stream)) Violation("a copy of pageable memory cannot be captured");
  if (KindOf(copy.to) != MemoryKind::kDevice) {
    Enqueue(stream, copy);
    cudaStreamSynchronize(stream);
    return;
  }
  std::vector<std::byte> staged(copy.from, copy.from + copy.Extent(copy.from_pitch));
  Enqueue(stream, [copy, staged = std::move(staged)] {
    Copy from_staged = copy;
    from_staged.from = staged.data();
    from_staged();
  });
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaMalloc(void** address, size_t bytes) {
  return AllocateFor("cudaMalloc", MemoryKind::kDevice, address, bytes);
}

cudaError_t cudaMallocHost(void** address, size_t bytes) {
  return AllocateFor("cudaMallocHost", MemoryKind::kPinned, address, bytes);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return AllocateFor("cudaHostAlloc", MemoryKind::kPinned, address, bytes);
}

// Kernels run on the host, so they can read such memory anyway.
cudaError_t cudaHostRegister(void* address, size_t bytes, unsigned /*flags*/) {
  CheckNoCapture("cudaHostRegister");
  return Register(address, bytes) ? cudaSuccess : Fail(cudaErrorHostMemoryAlreadyRegistered);
}

cudaError_t cudaHostUnregister(void* address) {
  return Unregister(address) ? cudaSuccess : Fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* address, unsigned /*flags*/) {
  *on_device = address;
  return cudaSuccess;
}

cudaError_t cudaFree(void* address) { return FreeFor("cudaFree", MemoryKind::kDevice, address); }

cudaError_t cudaFreeHost(void* address) {
  return FreeFor("cudaFreeHost", MemoryKind::kPinned, address);
}

cudaError_t cudaMemGetInfo(size_t* free_bytes, size_t* total_bytes) {
  *total_bytes = DeviceMemoryBytes();
  *free_bytes = *total_bytes - std::min(*total_bytes, AllocatedDeviceBytes(CurrentDevice()));
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
  if (width == 0 || height == 0) return cudaSuccess;
  const Copy copy{static_cast<std::byte*>(to),
                  to_pitch,
                  static_cast<const std::byte*>(from),
                  from_pitch,
                  width,
                  height};
  CheckCopy(copy, kind);
  if (IsGlobalMemory(from) && IsGlobalMemory(to)) {
    Enqueue(stream, copy);
  } else {
    QueuePageableCopy(copy, stream);
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  CheckNoCapture("cudaMemcpy");
  cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  if (bytes == 0) return cudaSuccess;
  CheckAllocated("a memset", address, bytes);
  Enqueue(stream, [=] { std::memset(address, value, bytes); });
  return cudaSuccess;
}

// Despite its name, the real one does not wait either.
cudaError_t cudaMemset(void* address, int value, size_t bytes) {
  CheckNoCapture("cudaMemset");
  return cudaMemsetAsync(address, value, bytes, nullptr);
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace conclave::kernels::cuda_host
