#include "worker/backend/nvidia_driver.h"

#include <dlfcn.h>
#include <glob.h>

#include <cstdlib>
#include <string_view>

namespace conclave {
namespace {

// Results of cuInit.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

// CUDA sees no card after any entry that names none. These spellings are no slips of the pen:
// NoDevFiles is Slurm's.
bool HidesEveryCard(std::string_view visible) {
  return visible.empty() || visible == "-1" || visible == "none" || visible == "NoDevFiles";
}

// The kernel's driver makes one for each card, and a container has those that it was given.
bool HasDeviceFile() {
  glob_t found{};
  const bool any = glob("/dev/nvidia[0-9]*", GLOB_NOSORT, nullptr, &found) == 0;
  globfree(&found);
  return any;
}

}  // namespace

std::optional<std::string> WhyNoGpu() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible != nullptr && HidesEveryCard(visible)) return "CUDA_VISIBLE_DEVICES hides every GPU";
  if (HasDeviceFile()) return std::nullopt;

  void* const driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  auto* const start =
      driver == nullptr ? nullptr : reinterpret_cast<int (*)(unsigned)>(dlsym(driver, "cuInit"));
  const int result = start == nullptr ? 0 : start(0);
  if (driver == nullptr || result == kStubLibrary) return "no NVIDIA driver is installed";
  if (result == kNoDevice) return "the NVIDIA driver shows no GPU";
  return std::nullopt;
}

}  // namespace conclave
