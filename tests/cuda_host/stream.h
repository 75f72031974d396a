// What the other stand-ins need from streams.
//
// A stream works on its own OS thread, and as late as it may: when the host queries it or waits for
// it, or else after a delay. So a host that forgets to wait sees stale data every time.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>
#include <memory>
#include <string_view>

namespace conclave::kernels::cuda_host {

// May block, and must bear running many times, as part of a graph.
using Work = std::function<void()>;

// Queues `work`, or records it if the stream is being captured.
void Enqueue(cudaStream_t stream, Work work);
// The same for a kernel or a graph, whose launch the driver may block until the stream has run it.
void EnqueueLaunch(cudaStream_t stream, Work work);
bool IsCapturing(cudaStream_t stream);
// The graph being captured, and its instances, hold `token` until the host destroys them, and for
// ever if one of them is then in flight.
void KeepWithGraph(cudaStream_t stream, std::shared_ptr<void> token);

// While a non-blocking NCCL call has yet to queue its work, any use of its stream is a violation.
void SetAwaitingNccl(cudaStream_t stream, bool awaiting);

// Fails if a capture is under way that forbids this thread to allocate or wait.
void CheckNoCapture(std::string_view call);

}  // namespace conclave::kernels::cuda_host
