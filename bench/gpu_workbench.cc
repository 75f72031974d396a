#include "bench/gpu_workbench.h"

#include <cuda_runtime_api.h>

#include <algorithm>

#include "base/status.h"
#include "kernels/cuda/runtime/stream.h"

namespace conclave::kernels {
namespace {

constexpr std::byte kSmallNumberByte{0x3C};

using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;

absl::StatusOr<Event> RecordEvent(cudaStream_t stream) {
  cudaEvent_t created = nullptr;
  RETURN_IF_ERROR(cuda::ToStatus(cudaEventCreate(&created), "cannot create an event"));
  Event event(created, cudaEventDestroy);
  RETURN_IF_ERROR(cuda::ToStatus(cudaEventRecord(created, stream), "cannot record an event"));
  return event;
}

}  // namespace

std::byte* GpuWorkbench::Allocate(size_t bytes) {
  memory_.push_back(device_.Allocate(bytes, Device::Usage::kFilledAtOnce).value());
  cudaMemsetAsync(memory_.back().get(), std::to_integer<int>(kSmallNumberByte), bytes,
                  device_.stream());
  return memory_.back().get();
}

Rows GpuWorkbench::UniformRows(int count, int width, Encoding type) {
  return {Allocate(BytesPerValue(type) * count * width), count, width, type};
}

Rows GpuWorkbench::RandomRows(int count, int width, float deviation) {
  std::vector<float> values(static_cast<size_t>(count) * width);
  std::normal_distribution<float> normal(0, deviation);
  std::ranges::generate(values, [&] { return normal(random_); });
  return {Upload(values), count, width};
}

// Any bytes are a valid packed matrix, unless it is permuted.
Matrix GpuWorkbench::UniformMatrix(const MatrixFormat& format) {
  CONCLAVE_CHECK(!format.group.is_permuted);
  return {format, Allocate(device_.PackedBytes(format))};
}

absl::StatusOr<double> GpuWorkbench::Time(benchmark::State& state, int turns,
                                          const std::function<void(int)>& queue) {
  // The first launch of a kernel loads it.
  queue(0);
  RETURN_IF_ERROR(device_.Synchronize());
  const auto queue_all = [&] {
    for (int turn = 0; turn < turns; ++turn) queue(turn);
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const std::unique_ptr<CudaGraph> graph, device_.Capture(queue_all));
  double total = 0;
  while (state.KeepRunning()) {
    // While the card runs this replay, the host launches the one that is timed.
    graph->Replay();
    ASSIGN_OR_RETURN(const double seconds, Seconds([&] { graph->Replay(); }));
    state.SetIterationTime(seconds / turns);
    total += seconds / turns;
  }
  return total / static_cast<double>(state.iterations());
}

absl::StatusOr<double> GpuWorkbench::CopyBandwidth(size_t bytes) {
  constexpr int kTries = 10;
  const std::byte* from = Allocate(bytes);
  std::byte* to = Allocate(bytes);
  const auto copy = [&] {
    cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, device_.stream());
  };
  double best = 0;
  for (int attempt = 0; attempt < kTries; ++attempt) {
    copy();
    ASSIGN_OR_RETURN(const double seconds, Seconds(copy));
    best = std::max(best, 2 * static_cast<double>(bytes) / seconds);
  }
  return best;
}

absl::StatusOr<double> GpuWorkbench::Seconds(const std::function<void()>& queue) {
  ASSIGN_OR_RETURN(const Event start, RecordEvent(device_.stream()));
  queue();
  ASSIGN_OR_RETURN(const Event end, RecordEvent(device_.stream()));
  RETURN_IF_ERROR(cuda::ToStatus(cudaGetLastError(), "cannot queue the work"));
  RETURN_IF_ERROR(device_.Synchronize());
  float milliseconds = 0;
  RETURN_IF_ERROR(cuda::ToStatus(cudaEventElapsedTime(&milliseconds, start.get(), end.get()),
                                 "cannot read the time"));
  return milliseconds / 1e3;
}

}  // namespace conclave::kernels
