// The device's one stream: its first failure, its waits and its captures. Every call that may wait
// for the driver is shown to a DeviceWatch.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/runtime/cuda_graph.h"
#include "kernels/device_watch.h"

namespace conclave::kernels::cuda {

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

using Event = Owned<cudaEvent_t, cudaEventDestroy>;
// For ordering and waiting. It keeps no time.
absl::StatusOr<Event> CreateEvent();

// After a failure nothing more is queued, since it would read what the failed work did not write.
// The same holds from a wait that the watchdog ended until Synchronize has reported that.
class Stream {
 public:
  // `watch` must outlive the stream.
  static absl::StatusOr<std::unique_ptr<Stream>> Create(DeviceWatch& watch);

  // Whatever is then queued on it follows any work that was held.
  cudaStream_t get() {
    ReleaseHeldWork();
    return stream_.get();
  }
  bool ok() const { return failure_.ok() && interruption_.ok(); }
  bool capturing() const { return capturing_; }
  std::function<absl::Status()> SetWatchdog(std::function<absl::Status()> watchdog) {
    return std::exchange(watchdog_, std::move(watchdog));
  }

  // Calls `queue`, and keeps a failure of the runtime under the name `operation`, a literal.
  void Queue(const char* operation, absl::FunctionRef<void()> queue);
  // Likewise, for a function that takes the stream and then these arguments.
  void QueueCall(const char* operation, auto launch, const auto&... arguments) {
    Queue(operation, [&] { launch(get(), arguments...); });
  }
  // Puts `queue` off until the stream is next used. It may be dropped if the stream fails.
  void Hold(std::function<void()> queue) {
    if (ok()) held_ = std::move(queue);
  }
  bool holds_work() const { return held_ != nullptr; }
  void ReleaseHeldWork() {
    if (held_) std::exchange(held_, nullptr)();
  }
  // Keeps the first that is not OK.
  void Fail(const absl::Status& status, std::string_view operation);
  // For operations that involve the host, which a capture refuses. False if they must not go on.
  bool AllowsHostAccess(const char* operation);

  // Both return ok().
  bool WaitFor(cudaEvent_t event);
  bool WaitUntilIdle();
  // As in CudaDevice.
  void EndLeg();
  // The failure, which stays, or else the watchdog's error, which does not.
  absl::Status TakeStatus();

  // A failure while capturing has run nothing, so it is returned and does not stay.
  absl::StatusOr<std::unique_ptr<CudaGraph>> Capture(
      const std::function<absl::Status()>& queue_work);

 private:
  class Graph;
  using Executable = Owned<cudaGraphExec_t, cudaGraphExecDestroy>;

  Stream(cudaStream_t stream, DeviceWatch& watch) : stream_(stream), watch_(watch) {}

  // Returns ok(), which the watchdog's error makes false.
  bool ConsultWatchdog();
  bool Poll(absl::FunctionRef<cudaError_t()> query);
  void BeginCapturedLeg();
  void EndCapturedLeg();

  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  DeviceWatch& watch_;
  std::function<absl::Status()> watchdog_;
  std::function<void()> held_;
  absl::Status failure_;
  absl::Status interruption_;
  const char* last_operation_ = "start-up";
  std::array<Event, 2> leg_ends_;  // of the latest leg, and of the one before
  std::atomic<bool> capturing_ = false;
  std::vector<Executable> captured_legs_;
};

}  // namespace conclave::kernels::cuda
