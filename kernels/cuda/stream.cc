#include "kernels/cuda/stream.h"

#include <chrono>
#include <thread>
#include <utility>

#include "base/status.h"

namespace conclave::cuda {
namespace {

// A sleep would add its length to a decode step. Waits far longer than those can afford it.
constexpr std::chrono::milliseconds kSpinTime{100};
constexpr std::chrono::microseconds kSleepTime{200};

class Graph final : public CudaGraph {
 public:
  Graph(Stream& stream, cudaGraphExec_t executable) : stream_(stream), executable_(executable) {}

  void Replay() override {
    stream_.Queue("Replay", [&] { cudaGraphLaunch(executable_.get(), stream_.get()); });
  }

 private:
  Stream& stream_;
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace

absl::Status ToStatus(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  const ErrorFactory& make = error == cudaErrorMemoryAllocation ? ResourceExhausted : Internal;
  return make("{}: {}", what, cudaGetErrorString(error));
}

absl::StatusOr<std::unique_ptr<Stream>> Stream::Create() {
  cudaStream_t stream = nullptr;
  RETURN_IF_ERROR(ToStatus(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking),
                           "cannot create a CUDA stream"));
  return std::unique_ptr<Stream>(new Stream(stream));
}

void Stream::Queue(const char* operation, absl::FunctionRef<void()> queue) {
  if (!ok()) return;
  queue();
  last_operation_ = operation;
  Fail(ToStatus(cudaGetLastError(), "CUDA error"), operation);
}

void Stream::Fail(const absl::Status& status, std::string_view operation) {
  if (failure_.ok() && !status.ok()) failure_ = WithContext(status, operation);
}

bool Stream::AllowsHostAccess(const char* operation) {
  if (capturing_) Fail(FailedPrecondition("not allowed while a graph is captured"), operation);
  return ok();
}

bool Stream::WaitFor(cudaEvent_t event) {
  return Poll([&] { return cudaEventQuery(event); });
}

bool Stream::WaitUntilIdle() {
  if (!AllowsHostAccess("Synchronize")) return false;
  // Others queue work on the stream too.
  Fail(ToStatus(cudaGetLastError(), "CUDA error"), "work queued from outside the device");
  return Poll([&] { return cudaStreamQuery(get()); });
}

bool Stream::Poll(absl::FunctionRef<cudaError_t()> query) {
  const auto start = std::chrono::steady_clock::now();
  while (ok()) {
    const cudaError_t state = query();
    if (state == cudaSuccess) return true;
    if (state != cudaErrorNotReady) {
      Fail(ToStatus(state, "CUDA error"), fmt::format("{} or work before it", last_operation_));
      break;
    }
    if (watchdog_) interruption_ = watchdog_();
    if (std::chrono::steady_clock::now() - start < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kSleepTime);
    }
  }
  return false;
}

absl::Status Stream::TakeStatus() {
  const absl::Status interruption = std::exchange(interruption_, absl::OkStatus());
  return failure_.ok() ? interruption : failure_;
}

absl::StatusOr<std::unique_ptr<CudaGraph>> Stream::Capture(
    const std::function<absl::Status()>& queue_work) {
  if (!AllowsHostAccess("Capture")) return TakeStatus();
  // In the default mode, calls that other threads make meanwhile would spoil the capture.
  RETURN_IF_ERROR(ToStatus(cudaStreamBeginCapture(get(), cudaStreamCaptureModeThreadLocal),
                           "cannot begin a CUDA graph"));
  capturing_ = true;
  absl::Status status = queue_work();
  capturing_ = false;
  status.Update(std::exchange(failure_, absl::OkStatus()));
  status.Update(ToStatus(cudaGetLastError(), "cannot capture a CUDA graph"));
  cudaGraph_t recorded = nullptr;
  status.Update(ToStatus(cudaStreamEndCapture(get(), &recorded), "cannot end a CUDA graph"));
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  RETURN_IF_ERROR(status);

  cudaGraphExec_t executable = nullptr;
  RETURN_IF_ERROR(
      ToStatus(cudaGraphInstantiate(&executable, recorded, cudaGraphInstantiateFlagUseNodePriority),
               "cannot instantiate a CUDA graph"));
  return std::make_unique<Graph>(*this, executable);
}

}  // namespace conclave::cuda
