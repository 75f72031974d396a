#include "kernels/cuda/runtime/stream.h"

#include <chrono>
#include <thread>
#include <utility>

#include <nvtx3/nvToolsExt.h>

#include "base/status.h"

namespace conclave::kernels::cuda {
namespace {

// A sleep would add its length to a decode step. Waits far longer than those can afford it.
constexpr std::chrono::milliseconds kSpinTime{100};
constexpr std::chrono::microseconds kSleepTime{200};

}  // namespace

class Stream::Graph final : public CudaGraph {
 public:
  Graph(Stream& stream, std::vector<Executable> legs) : stream_(stream), legs_(std::move(legs)) {}
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;
  ~Graph() override {
    const DeviceWatch::Call call(stream_.watch_);
    legs_.clear();
  }

  void Replay() override {
    for (const Executable& leg : legs_) {
      if (&leg != &legs_.front()) stream_.EndLeg();
      if (!stream_.ConsultWatchdog()) return;
      stream_.Queue("Replay", [&] { cudaGraphLaunch(leg.get(), stream_.get()); });
    }
  }

 private:
  Stream& stream_;
  std::vector<Executable> legs_;
};

absl::Status ToStatus(cudaError_t error, std::string_view what) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();
  if (error == cudaErrorNoKernelImageForDevice || error == cudaErrorUnsupportedPtxVersion) {
    return FailedPrecondition(
        "{}: {}; build with this card among CONCLAVE_CUDA_ARCHITECTURES, or update the driver",
        what, cudaGetErrorString(error));
  }
  const ErrorFactory& make = error == cudaErrorMemoryAllocation ? ResourceExhausted : Internal;
  return make("{}: {}", what, cudaGetErrorString(error));
}

absl::StatusOr<Event> CreateEvent() {
  cudaEvent_t event = nullptr;
  RETURN_IF_ERROR(ToStatus(cudaEventCreateWithFlags(&event, cudaEventDisableTiming),
                           "cannot create a CUDA event"));
  return Event(event);
}

absl::StatusOr<std::unique_ptr<Stream>> Stream::Create(DeviceWatch& watch) {
  cudaStream_t handle = nullptr;
  RETURN_IF_ERROR(ToStatus(cudaStreamCreateWithFlags(&handle, cudaStreamNonBlocking),
                           "cannot create a CUDA stream"));
  std::unique_ptr<Stream> stream(new Stream(handle, watch));
  for (Event& event : stream->leg_ends_) {
    ASSIGN_OR_RETURN(event, CreateEvent());
  }
  return stream;
}

void Stream::Queue(const char* operation, absl::FunctionRef<void()> queue) {
  ReleaseHeldWork();
  if (!ok()) return;
  const DeviceWatch::Call call(watch_);
  // A profiler shows the operation's name above its kernels. Without one this does nothing.
  nvtxRangePushA(operation);
  queue();
  nvtxRangePop();
  last_operation_ = operation;
  Fail(ToStatus(cudaGetLastError(), "CUDA error"), operation);
}

void Stream::Fail(const absl::Status& status, std::string_view operation) {
  if (failure_.ok() && !status.ok()) failure_ = WithContext(status, operation);
}

bool Stream::AllowsHostAccess(const char* operation) {
  ReleaseHeldWork();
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

void Stream::EndLeg() {
  if (capturing_) {
    if (!ok()) return;
    EndCapturedLeg();
    return BeginCapturedLeg();
  }
  std::swap(leg_ends_.front(), leg_ends_.back());
  Queue("EndLeg", [&] { cudaEventRecord(leg_ends_.front().get(), get()); });
  // An event that was never recorded counts as complete.
  WaitFor(leg_ends_.back().get());
}

bool Stream::ConsultWatchdog() {
  if (ok() && watchdog_) interruption_ = watchdog_();
  return ok();
}

bool Stream::Poll(absl::FunctionRef<cudaError_t()> query) {
  const DeviceWatch::Call call(watch_);
  const auto start = std::chrono::steady_clock::now();
  while (ok()) {
    const cudaError_t state = query();
    if (state == cudaSuccess) return true;
    if (state != cudaErrorNotReady) {
      Fail(ToStatus(state, "CUDA error"), fmt::format("{} or work before it", last_operation_));
      break;
    }
    ConsultWatchdog();
    if (std::chrono::steady_clock::now() - start < kSpinTime) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(kSleepTime);
    }
  }
  return false;
}

absl::Status Stream::TakeStatus() {
  ReleaseHeldWork();
  const absl::Status interruption = std::exchange(interruption_, absl::OkStatus());
  return failure_.ok() ? interruption : failure_;
}

absl::StatusOr<std::unique_ptr<CudaGraph>> Stream::Capture(
    const std::function<absl::Status()>& queue_work) {
  if (!AllowsHostAccess("Capture")) return TakeStatus();
  // In this order, so that a thread that alarms the watchdog and then sees no capture is right.
  capturing_ = true;
  if (!ConsultWatchdog()) {
    capturing_ = false;
    return TakeStatus();
  }
  BeginCapturedLeg();
  absl::Status status = ok() ? queue_work() : absl::OkStatus();
  EndCapturedLeg();
  capturing_ = false;
  std::vector<Executable> legs = std::exchange(captured_legs_, {});
  status.Update(std::exchange(failure_, absl::OkStatus()));
  RETURN_IF_ERROR(status);
  return std::make_unique<Graph>(*this, std::move(legs));
}

void Stream::BeginCapturedLeg() {
  const DeviceWatch::Call call(watch_);
  // In the default mode, calls that other threads make meanwhile would spoil the capture.
  failure_.Update(ToStatus(cudaStreamBeginCapture(get(), cudaStreamCaptureModeThreadLocal),
                           "cannot begin a CUDA graph"));
}

void Stream::EndCapturedLeg() {
  ReleaseHeldWork();
  const DeviceWatch::Call call(watch_);
  failure_.Update(ToStatus(cudaGetLastError(), "cannot capture a CUDA graph"));
  cudaGraph_t recorded = nullptr;
  failure_.Update(ToStatus(cudaStreamEndCapture(get(), &recorded), "cannot end a CUDA graph"));
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  if (!failure_.ok()) return;
  cudaGraphExec_t executable = nullptr;
  failure_ =
      ToStatus(cudaGraphInstantiate(&executable, recorded, cudaGraphInstantiateFlagUseNodePriority),
               "cannot instantiate a CUDA graph");
  captured_legs_.emplace_back(executable);
}

}  // namespace conclave::kernels::cuda
