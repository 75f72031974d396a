// The runtime's calls about devices and errors.

#include "tests/cuda_host/devices.h"

#include <cstring>
#include <utility>

#include "tests/cuda_host/block.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

thread_local int current_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

int DeviceCount() { return static_cast<int>(Setting("CONCLAVE_CUDA_HOST_DEVICES", 1)); }

int Capability() { return static_cast<int>(Setting("CONCLAVE_CUDA_HOST_CAPABILITY", 80)); }

cudaError_t CheckOrdinal(int device) {
  if (const uint64_t error = Setting("CONCLAVE_CUDA_HOST_START_ERROR", 0); error != 0) {
    return Fail(static_cast<cudaError_t>(error));
  }
  if (DeviceCount() == 0) return Fail(cudaErrorNoDevice);
  return device >= 0 && device < DeviceCount() ? cudaSuccess : Fail(cudaErrorInvalidDevice);
}

std::pair<const char*, const char*> NameAndText(cudaError_t error) {
  switch (error) {
    case cudaSuccess:
      return {"cudaSuccess", "no error"};
    case cudaErrorMemoryAllocation:
      return {"cudaErrorMemoryAllocation", "out of memory"};
    case cudaErrorNoDevice:
      return {"cudaErrorNoDevice", "no CUDA-capable device is detected"};
    case cudaErrorInvalidDevice:
      return {"cudaErrorInvalidDevice", "invalid device ordinal"};
    case cudaErrorNotReady:
      return {"cudaErrorNotReady", "device not ready"};
    default:
      return {"cudaErrorUnknown", "unknown error"};
  }
}

}  // namespace

int CurrentDevice() { return current_device; }
size_t DeviceMemoryBytes() { return Setting("CONCLAVE_CUDA_HOST_MEMORY_MIB", 1024) << 20; }
bool IsHopper() { return Capability() == 90; }
cudaError_t Fail(cudaError_t error) { return last_error = error; }

// With C linkage these define the functions that the toolkit declares, whatever the namespace.
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return NameAndText(error).first; }
const char* cudaGetErrorString(cudaError_t error) { return NameAndText(error).second; }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int* version) { return cudaRuntimeGetVersion(version); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = DeviceCount();
  return CheckOrdinal(0);
}

cudaError_t cudaSetDevice(int device) {
  const cudaError_t error = CheckOrdinal(device);
  if (error == cudaSuccess) current_device = device;
  return error;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return CheckOrdinal(current_device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  *properties = {};
  std::strcpy(properties->name, "Emulated GPU");
  properties->uuid.bytes[0] = static_cast<char>(device);
  properties->pciBusID = device;
  properties->major = Capability() / 10;
  properties->minor = Capability() % 10;
  properties->totalGlobalMem = DeviceMemoryBytes();
  properties->multiProcessorCount = static_cast<int>(Setting("CONCLAVE_CUDA_HOST_PROCESSORS", 4));
  properties->warpSize = kWarpSize;
  properties->maxThreadsPerBlock = kMaxThreadsPerBlock;
  properties->sharedMemPerBlock = 48 << 10;
  properties->sharedMemPerBlockOptin = kMaxSharedBytes;
  properties->sharedMemPerMultiprocessor = 164 << 10;
  properties->maxThreadsPerMultiProcessor = 2048;
  return CheckOrdinal(device);
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  cudaDeviceProp properties;
  const cudaError_t error = cudaGetDeviceProperties(&properties, device);
  const std::pair<cudaDeviceAttr, size_t> known[] = {
      {cudaDevAttrComputeCapabilityMajor, properties.major},
      {cudaDevAttrComputeCapabilityMinor, properties.minor},
      {cudaDevAttrMultiProcessorCount, properties.multiProcessorCount},
      {cudaDevAttrMaxThreadsPerMultiProcessor, properties.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, properties.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, properties.sharedMemPerBlockOptin}};
  for (const auto& [name, known_value] : known) {
    if (name != attribute) continue;
    *value = static_cast<int>(known_value);
    return error;
  }
  Violation("the harness has no device attribute {}", static_cast<int>(attribute));
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace conclave::kernels::cuda_host
