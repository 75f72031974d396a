#include "kernels/cuda/trial/trial.h"

#include <algorithm>
#include <array>
#include <chrono>

#include "base/status.h"
#include "kernels/cuda/cuda_device.h"
#include "kernels/cuda/libraries/cublas.h"
#include "kernels/cuda/libraries/flashinfer_gqa.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/cuda/trial/trial_jobs.h"

namespace conclave::kernels {
namespace {

using Duration = std::chrono::duration<double, std::micro>;
using self_check::Probe;

absl::StatusOr<cudaDeviceProp> CardAt(int ordinal) {
  cudaDeviceProp card{};
  RETURN_IF_ERROR(cuda::ToStatus(cudaGetDeviceProperties(&card, ordinal), "cannot query the GPU"));
  return card;
}

absl::StatusOr<Duration> TimeOnCard(CudaDevice& device, CudaGraph& graph) {
  std::array<cuda::Event, 2> ends;
  for (cuda::Event& end : ends) {
    cudaEvent_t event = nullptr;
    RETURN_IF_ERROR(cuda::ToStatus(cudaEventCreate(&event), "cannot create an event"));
    end.reset(event);
  }
  cudaEventRecord(ends[0].get(), device.stream());
  graph.Replay();
  cudaEventRecord(ends[1].get(), device.stream());
  RETURN_IF_ERROR(device.Synchronize());
  float milliseconds = 0;
  RETURN_IF_ERROR(cuda::ToStatus(cudaEventElapsedTime(&milliseconds, ends[0].get(), ends[1].get()),
                                 "cannot time the GPU"));
  return Duration(1000 * milliseconds);
}

// The first run loads the kernels. The others are a graph's, as in decoding, and the probe observes
// the first of those. The quickest is the least disturbed.
absl::StatusOr<Duration> RunAndTime(CudaDevice& device, const cuda::TrialJob& job, Probe& probe) {
  constexpr int kMostRuns = 20;
  constexpr std::chrono::milliseconds kEnough{100};
  job.queue();
  RETURN_IF_ERROR(device.Synchronize());
  ASSIGN_OR_RETURN(const std::unique_ptr<CudaGraph> graph, device.Capture([&] {
    job.queue();
    return probe.status();
  }));
  graph->Replay();
  probe.Observe(job.out);
  RETURN_IF_ERROR(probe.status());
  Duration quickest = Duration::max();
  const auto deadline = std::chrono::steady_clock::now() + kEnough;
  for (int run = 0; run < kMostRuns; ++run) {
    ASSIGN_OR_RETURN(const Duration time, TimeOnCard(device, *graph));
    quickest = std::min(quickest, time);
    if (std::chrono::steady_clock::now() > deadline) break;
  }
  return quickest;
}

// Those that the timed job lacks. What a worker's self-check would find in a library must be found
// here, where it costs only a warning.
absl::Status CheckOddShapes(Device& device, Library library) {
  const Encoding cache =
      library == Library::kFloat8GqaDecode || library == Library::kFloat8MlaDecode
          ? Encoding::kFloat8
          : Encoding::kBfloat16;
  switch (library) {
    // These have activations that FP8 holds exactly.
    case Library::kFloat8Dense:
      return CompareFloat8WithCpu(device, MultiplyKind::kDense);
    case Library::kFloat8Experts:
    case Library::kMxfp4Experts:
      return CompareFloat8WithCpu(device, MultiplyKind::kGrouped);
    case Library::kGqaDecode:
    case Library::kFloat8GqaDecode:
      return CompareAttentionWithCpu(
          device, {.cache_encoding = cache,
                   .attention = {{3, 1, cuda::kGqaHeadSize}, {4, 2, cuda::kGqaHeadSize, 135}}});
    // So few heads make clusters of one block.
    case Library::kMlaDecode:
    case Library::kFloat8MlaDecode:
      return CompareAttentionWithCpu(
          device, {.cache_encoding = cache,
                   .latent_attention = {
                       {40, cuda::kMlaRowSize, cuda::kMlaRotarySize, cuda::kMlaLatentSize}}});
    default:
      return absl::OkStatus();
  }
}

absl::Status Challenge(int ordinal, Library library, int multiprocessors, const Probe& expected,
                       Duration own_time) {
  CudaOptions options{.ordinal = ordinal, .libraries = {library}};
  // It ends in the same kernel.
  if (library == Library::kMxfp4Experts) options.libraries.push_back(Library::kFloat8Experts);
  ASSIGN_OR_RETURN(const std::unique_ptr<CudaDevice> device, MakeCudaDevice(options));
  RETURN_IF_ERROR(CheckOddShapes(*device, library));
  const uint64_t jobs_before = device->library_jobs();
  Probe probe(*device);
  const cuda::TrialJob job = cuda::MakeTrialJob(library, multiprocessors, probe);
  ASSIGN_OR_RETURN(const Duration time, RunAndTime(*device, job, probe));
  if (device->library_jobs() == jobs_before) return Internal("it has no algorithm for the trial");
  RETURN_IF_ERROR(self_check::Compare(probe, expected, job.tolerance, "the portable kernel's"));
  if (time < own_time) return absl::OkStatus();
  const absl::Status slower = Internal("it took {:.0f} µs, and the portable kernels {:.0f}",
                                       time.count(), own_time.count());
  // Other work on the card may have decided a close race.
  return time < 2 * own_time ? absl::AbortedError(slower.message()) : slower;
}

}  // namespace

absl::StatusOr<TrialGround> FindTrialGround(int ordinal) {
  ASSIGN_OR_RETURN(const cudaDeviceProp card, CardAt(ordinal));
  int driver = 0;
  RETURN_IF_ERROR(cuda::ToStatus(cudaDriverGetVersion(&driver), "cannot query the driver"));
  return TrialGround{IsHopper(card.major, card.minor),
                     fmt::format("{}, sm_{}{}, {} multiprocessors, driver API {}, cuBLASLt {}",
                                 card.name, card.major, card.minor, card.multiProcessorCount,
                                 driver, cuda::Cublas::InstalledVersion())};
}

absl::Status TryLibrary(int ordinal, Library library) {
  ASSIGN_OR_RETURN(const cudaDeviceProp card, CardAt(ordinal));
  ASSIGN_OR_RETURN(const std::unique_ptr<CudaDevice> own, MakeCudaDevice({.ordinal = ordinal}));
  Probe probe(*own);
  const cuda::TrialJob job = cuda::MakeTrialJob(library, card.multiProcessorCount, probe);
  const absl::StatusOr<Duration> own_time = RunAndTime(*own, job, probe);
  if (!own_time.ok()) return Unavailable("{}", Message(own_time.status()));

  const absl::Status verdict =
      Challenge(ordinal, library, card.multiProcessorCount, probe, *own_time);
  if (verdict.ok() || absl::IsResourceExhausted(verdict) || absl::IsAborted(verdict))
    return verdict;
  // Libraries report a lack of memory in their own ways.
  const absl::StatusOr<CudaDevice::Memory> memory = own->memory();
  if (memory.ok() && memory->free_bytes < memory->total_bytes / 20) {
    return ResourceExhausted("the GPU's memory is nearly full, and {}", Message(verdict));
  }
  return FailedPrecondition("{}", Message(verdict));
}

}  // namespace conclave::kernels
