// The runtime's streams, events and graphs.

#include "tests/cuda_host/stream.h"

#include <atomic>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/hangs.h"
#include "tests/cuda_host/tally.h"
#include "tests/cuda_host/violation.h"
#include "tests/cuda_host/work_queue.h"

namespace conclave::kernels::cuda_host {
namespace {

// Work from all the streams of a capture is kept in the order of its calls, which is one of the
// orders that the graph allows.
struct Capture {
  cudaStream_t origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::vector<Work> work;
  std::vector<std::shared_ptr<void>> tokens;
  bool ended = false;
};

// All that a stream had been given at some moment.
struct Mark {
  std::shared_ptr<WorkQueue> queue;
  uint64_t position = 0;

  cudaError_t Poll() const {
    return queue == nullptr || queue->Poll(position) ? cudaSuccess : cudaErrorNotReady;
  }
  cudaError_t Wait() const {
    if (queue != nullptr) queue->Wait(position);
    return cudaSuccess;
  }
};

}  // namespace
}  // namespace conclave::kernels::cuda_host

// NOLINTBEGIN(readability-identifier-naming): the types behind the runtime's handles.
struct CUstream_st {
  int device = conclave::kernels::cuda_host::CurrentDevice();
  std::shared_ptr<conclave::kernels::cuda_host::WorkQueue> queue =
      std::make_shared<conclave::kernels::cuda_host::WorkQueue>();
  std::shared_ptr<conclave::kernels::cuda_host::Capture> capture;
  bool awaiting_nccl = false;
};
struct CUevent_st {
  bool timed;
  conclave::kernels::cuda_host::Mark mark;
  std::shared_ptr<conclave::kernels::cuda_host::Capture> capture;
  std::shared_ptr<std::chrono::nanoseconds> time;
};
struct CUgraph_st {
  std::shared_ptr<const std::vector<conclave::kernels::cuda_host::Work>> work;
  std::vector<std::shared_ptr<void>> tokens;
};
struct CUgraphExec_st : CUgraph_st {
  // Each launch holds it until it has run.
  std::shared_ptr<int> in_flight = std::make_shared<int>();
};
// NOLINTEND(readability-identifier-naming)

namespace conclave::kernels::cuda_host {
namespace {

// Never destroyed, because streams may outlive main. The mutex also guards the streams' fields, and
// is never held during a wait.
struct Streams {
  std::mutex mutex;
  std::set<cudaStream_t> live;
  std::map<int, cudaStream_t> default_of_device;
  std::vector<std::shared_ptr<void>> stranded_tokens;
}& streams = *new Streams;

CUstream_st& Find(cudaStream_t stream) {
  if (stream == nullptr) {
    cudaStream_t& fallback = streams.default_of_device[CurrentDevice()];
    if (fallback == nullptr) streams.live.insert(fallback = new CUstream_st);
    return *fallback;
  }
  if (!streams.live.contains(stream)) Violation("a stream cannot be used after it is destroyed");
  return *stream;
}

CUstream_st& Use(cudaStream_t handle) {
  CUstream_st& stream = Find(handle);
  if (stream.awaiting_nccl) {
    Violation("after ncclInProgress, the stream must wait for ncclCommGetAsyncError to succeed");
  }
  return stream;
}

Mark MarkForHost(cudaStream_t handle) {
  StopIfDriverHangs();
  const std::lock_guard lock(streams.mutex);
  const CUstream_st& stream = Use(handle);
  if (stream.capture) Violation("the host cannot query or wait for a stream during its capture");
  return {stream.queue, stream.queue->end()};
}

const Mark& MarkForHost(cudaEvent_t event) {
  StopIfDriverHangs();
  if (event->capture) Violation("the host cannot query or wait for an event that was captured");
  return event->mark;
}

}  // namespace

void Enqueue(cudaStream_t stream, Work work) {
  const std::lock_guard lock(streams.mutex);
  CUstream_st& state = Use(stream);
  if (state.device != CurrentDevice()) {
    Violation("work must be queued with its stream's device current: expected {}, found {}",
              state.device, CurrentDevice());
  }
  if (!state.capture) return state.queue->Push(std::move(work));
  state.capture->work.push_back(std::move(work));
  ++GetTally().graph_nodes;
}

void EnqueueLaunch(cudaStream_t stream, Work work) {
  StopIfDriverHangs();
  Enqueue(stream, std::move(work));
  if (Setting("CONCLAVE_CUDA_HOST_BLOCKING_LAUNCHES", 0) != 0 && !IsCapturing(stream)) {
    MarkForHost(stream).Wait();
  }
}

bool IsCapturing(cudaStream_t stream) {
  const std::lock_guard lock(streams.mutex);
  return Find(stream).capture != nullptr;
}

void KeepWithGraph(cudaStream_t stream, std::shared_ptr<void> token) {
  const std::lock_guard lock(streams.mutex);
  Find(stream).capture->tokens.push_back(std::move(token));
}

void SetAwaitingNccl(cudaStream_t stream, bool awaiting) {
  const std::lock_guard lock(streams.mutex);
  Find(stream).awaiting_nccl = awaiting;
}

void CheckNoCapture(std::string_view call) {
  const std::lock_guard lock(streams.mutex);
  for (const CUstream_st* stream : streams.live) {
    const Capture* capture = stream->capture.get();
    if (capture == nullptr || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    if (capture->mode == cudaStreamCaptureModeGlobal ||
        capture->thread == std::this_thread::get_id()) {
      Violation("the host cannot allocate, free or wait during a capture: it called {}", call);
    }
  }
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {

// Streams never synchronise with the default stream, whatever their flags.
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  const std::lock_guard lock(streams.mutex);
  streams.live.insert(*stream = new CUstream_st);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  return cudaStreamCreateWithFlags(stream, flags);
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return cudaStreamCreateWithFlags(stream, 0); }

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  MarkForHost(stream).Wait();
  const std::lock_guard lock(streams.mutex);
  streams.live.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) { return MarkForHost(stream).Poll(); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Mark mark = MarkForHost(stream);
  CheckNoCapture("cudaStreamSynchronize");
  return mark.Wait();
}

cudaError_t cudaDeviceSynchronize() {
  CheckNoCapture("cudaDeviceSynchronize");
  std::vector<Mark> marks;
  {
    const std::lock_guard lock(streams.mutex);
    for (const CUstream_st* stream : streams.live) {
      if (stream->device == CurrentDevice()) marks.push_back({stream->queue, stream->queue->end()});
    }
  }
  for (const Mark& mark : marks) mark.Wait();
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{.timed = (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t handle) {
  if (event->timed) {
    event->time = std::make_shared<std::chrono::nanoseconds>();
    Enqueue(handle, [time = event->time] { *time = StreamTime(); });
  }
  const std::lock_guard lock(streams.mutex);
  const CUstream_st& stream = Use(handle);
  event->capture = stream.capture;
  event->mark = {stream.queue, stream.queue->end()};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  CheckNoCapture("cudaEventQuery");
  return MarkForHost(event).Poll();
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  CheckNoCapture("cudaEventSynchronize");
  return MarkForHost(event).Wait();
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (!start->time || !end->time) Violation("only recorded events with timing have a time");
  if (cudaEventQuery(start) != cudaSuccess || cudaEventQuery(end) != cudaSuccess) {
    return cudaErrorNotReady;
  }
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event, unsigned /*flags*/) {
  const std::lock_guard lock(streams.mutex);
  CUstream_st& stream = Use(handle);
  if (event->mark.queue == nullptr) return cudaSuccess;
  if ((event->capture && event->capture->ended) ||
      (stream.capture && stream.capture != event->capture)) {
    Violation("a dependency cannot cross the boundary of a capture");
  }
  stream.capture = event->capture;
  if (!stream.capture && stream.queue != event->mark.queue) {
    stream.queue->Push([mark = event->mark] { mark.Wait(); });
  }
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  if (handle == nullptr) Violation("the default stream cannot be captured");
  const std::lock_guard lock(streams.mutex);
  CUstream_st& stream = Use(handle);
  if (stream.capture) Violation("captures cannot be nested");
  stream.capture = std::make_shared<Capture>(Capture{handle, mode});
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = IsCapturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  const std::lock_guard lock(streams.mutex);
  const std::shared_ptr<Capture> capture = Use(handle).capture;
  if (!capture || capture->origin != handle)
    Violation("a capture ends on the stream that began it");
  capture->ended = true;
  for (CUstream_st* stream : streams.live) {
    if (stream->capture == capture) stream->capture = nullptr;
  }
  *graph = new CUgraph_st{std::make_shared<std::vector<Work>>(std::move(capture->work)),
                          std::move(capture->tokens)};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(executable, graph, flags);
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  if (IsCapturing(stream)) Violation("a graph cannot be launched during a capture");
  EnqueueLaunch(stream, [all_work = executable->work, in_flight = executable->in_flight] {
    for (const Work& work : *all_work) {
      StopIfCardHangs();
      work();
    }
  });
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

// CUDA frees a graph that is in flight at some later time, and promises none. Here it is never.
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  if (executable->in_flight.use_count() > 1) {
    const std::lock_guard lock(streams.mutex);
    streams.stranded_tokens.insert(streams.stranded_tokens.end(), executable->tokens.begin(),
                                   executable->tokens.end());
  }
  delete executable;
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

}  // namespace conclave::kernels::cuda_host
