// Shared libraries that are loaded on demand, so that the program starts on hosts without them.
#pragma once

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "base/status.h"

namespace conclave::kernels::cuda {

// It is never unloaded, so the functions found in it stay valid.
class DynamicLibrary {
 public:
  // Searches where the dynamic linker does. `soname` must outlive the result.
  static absl::StatusOr<DynamicLibrary> Open(const char* soname);

  template <typename Function>
  absl::Status Find(const char* name, Function*& out) const {
    ASSIGN_OR_RETURN(void* address, FindAddress(name));
    out = reinterpret_cast<Function*>(address);
    return absl::OkStatus();
  }

 private:
  DynamicLibrary(const char* soname, void* handle) : soname_(soname), handle_(handle) {}

  absl::StatusOr<void*> FindAddress(const char* name) const;

  const char* soname_;
  void* handle_;
};

}  // namespace conclave::kernels::cuda
