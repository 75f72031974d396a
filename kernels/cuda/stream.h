// The device's one stream: its first failure, its waits and its captures.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/cuda_device.h"

namespace conclave::cuda {

// OK, or "`what`: the runtime's message". It also clears the runtime's own record of the error, so
// that the next launch is not blamed for it.
absl::Status ToStatus(cudaError_t error, std::string_view what);

// Owns a handle of the runtime.
template <auto Destroy>
struct Destroyer {
  void operator()(auto* handle) const { Destroy(handle); }
};
template <typename Handle, auto Destroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Destroyer<Destroy>>;

// After a failure nothing more is queued, since it would read what the failed work did not write.
// The same holds from a wait that the watchdog ended until Synchronize has reported that.
class Stream {
 public:
  static absl::StatusOr<std::unique_ptr<Stream>> Create();

  cudaStream_t get() const { return stream_.get(); }
  bool ok() const { return failure_.ok() && interruption_.ok(); }
  bool capturing() const { return capturing_; }
  void SetWatchdog(std::function<absl::Status()> watchdog) { watchdog_ = std::move(watchdog); }

  // Calls `queue`, and keeps a failure of the runtime under the name `operation`, a literal.
  void Queue(const char* operation, absl::FunctionRef<void()> queue);
  // Keeps the first that is not OK.
  void Fail(const absl::Status& status, std::string_view operation);
  // For operations that involve the host, which a capture refuses. False if they must not go on.
  bool AllowsHostAccess(const char* operation);

  // Both return ok().
  bool WaitFor(cudaEvent_t event);
  bool WaitUntilIdle();
  // The failure, which stays, or else the watchdog's error, which does not.
  absl::Status TakeStatus();
  // For after a trial whose results are not needed. If the card itself has faulted, the next
  // operation fails again.
  void ForgiveFailure() { failure_ = absl::OkStatus(); }

  // A failure while capturing has run nothing, so it is returned and does not stay.
  absl::StatusOr<std::unique_ptr<CudaGraph>> Capture(
      const std::function<absl::Status()>& queue_work);

 private:
  explicit Stream(cudaStream_t stream) : stream_(stream) {}

  bool Poll(absl::FunctionRef<cudaError_t()> query);

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::function<absl::Status()> watchdog_;
  absl::Status failure_;
  absl::Status interruption_;
  const char* last_operation_ = "start-up";
  bool capturing_ = false;
};

}  // namespace conclave::cuda
