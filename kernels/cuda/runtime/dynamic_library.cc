#include "kernels/cuda/runtime/dynamic_library.h"

#include <dlfcn.h>

namespace conclave::kernels::cuda {

absl::StatusOr<DynamicLibrary> DynamicLibrary::Open(const char* soname) {
  void* handle = dlopen(soname, RTLD_NOW | RTLD_LOCAL);
  if (handle == nullptr) {
    return NotFound("cannot load {} ({}); install it, or add its folder to LD_LIBRARY_PATH", soname,
                    dlerror());
  }
  return DynamicLibrary(soname, handle);
}

absl::StatusOr<void*> DynamicLibrary::FindAddress(const char* name) const {
  void* address = dlsym(handle_, name);
  if (address == nullptr) return NotFound("{} has no {}; install a newer version", soname_, name);
  return address;
}

}  // namespace conclave::kernels::cuda
