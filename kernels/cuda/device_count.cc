// Counts the GPUs, and puts what keeps CUDA from starting in an operator's words.

#include <cuda_runtime_api.h>

#include <string>

#include "base/status.h"
#include "kernels/cuda/cuda_device.h"

namespace conclave::kernels {
namespace {

// As CUDA numbers its releases. A driver runs every toolkit of its own major release.
constexpr int kCuda12 = 12000;
constexpr int kOwnRelease = CUDART_VERSION / 1000;

std::string DescribeOldDriver() {
  int version = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
    return "the NVIDIA driver's libcuda.so.1 cannot be loaded; install the driver, or in a "
           "container, use the NVIDIA Container Toolkit with the compute capability";
  }
  const bool cuda12_would_run = kOwnRelease > 12 && version >= kCuda12;
  return fmt::format(
      "the NVIDIA driver supports CUDA {}.{}, but this build needs CUDA {}; update the driver to "
      "{} or later{}",
      version / 1000, version % 1000 / 10, kOwnRelease, kOwnRelease == 12 ? 535 : 580,
      cuda12_would_run ? ", or build Conclave with the CUDA 12.9 toolkit" : "");
}

const char* RemedyFor(cudaError_t error) {
  switch (error) {
    case cudaErrorNoDevice:
    case cudaErrorInvalidDevice:
      return "check CUDA_VISIBLE_DEVICES, that the nvidia module is loaded, and that this user may "
             "open /dev/nvidia*";
    case cudaErrorSystemNotReady:
      return "start nvidia-fabricmanager, of the same version as the driver";
    case cudaErrorSystemDriverMismatch:
      return "libcuda.so.1 and the kernel module differ in version, so reboot after an update";
    case cudaErrorCompatNotSupportedOnDevice:
      return "take CUDA's compat folder off the library path";
    case cudaErrorStubLibrary:
      return "take the toolkit's stubs folder off the library path";
    default:
      return "see what nvidia-smi and dmesg say, and that the nvidia_uvm module is loaded";
  }
}

}  // namespace

absl::StatusOr<int> CountCudaDevices() {
  int count = 0;
  cudaError_t error = cudaGetDeviceCount(&count);
  cudaGetLastError();
  if (error == cudaSuccess && count > 0) return count;
  if (error == cudaSuccess) error = cudaErrorNoDevice;
  if (error == cudaErrorInsufficientDriver) return Unavailable("{}", DescribeOldDriver());
  return Unavailable("CUDA cannot start: {}; {}", cudaGetErrorString(error), RemedyFor(error));
}

}  // namespace conclave::kernels
