#include "worker/backend/nvidia_driver.h"

#include <dlfcn.h>
#include <glob.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <string_view>
#include <vector>

namespace conclave::worker {
namespace {

// Results of cuInit.
constexpr int kStubLibrary = 34;
constexpr int kNoDevice = 100;

// CUDA sees no card after any entry that names none. These spellings are no slips of the pen:
// NoDevFiles is Slurm's.
bool HidesEveryCard(std::string_view visible) {
  return visible.empty() || visible == "-1" || visible == "none" || visible == "NoDevFiles";
}

std::vector<std::string> PathsLike(const char* pattern) {
  glob_t found{};
  glob(pattern, GLOB_NOSORT, nullptr, &found);
  std::vector<std::string> paths(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  globfree(&found);
  return paths;
}

// The kernel's driver makes one for each card, and a container has those that it was given.
bool HasDeviceFile() { return !PathsLike("/dev/nvidia[0-9]*").empty(); }

// As after a kernel update for which the module was not built.
bool HasCardButNoKernelModule() {
  const auto is_nvidia_gpu = [](const std::string& device) {
    std::string vendor;
    std::string kind;
    std::ifstream(device + "/vendor") >> vendor;
    std::ifstream(device + "/class") >> kind;
    return vendor == "0x10de" && kind.starts_with("0x03");
  };
  return PathsLike("/proc/driver/nvidia").empty() &&
         std::ranges::any_of(PathsLike("/sys/bus/pci/devices/*"), is_nvidia_gpu);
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
  if (result == kNoDevice && !HasCardButNoKernelModule()) return "the NVIDIA driver shows no GPU";
  return std::nullopt;
}

}  // namespace conclave::worker
