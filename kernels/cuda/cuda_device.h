// The CUDA back end. This header needs no CUDA toolkit, and a build without one links a version
// that finds no GPU.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/cuda_graph.h"
#include "kernels/device.h"
#include "kernels/device_watch.h"

struct CUstream_st;

namespace conclave::kernels {

// Every multiply rounds its activations to bfloat16, or to FP8 where a library takes FP8 weights,
// and accumulates in float32. No operation allocates, waits for the device or reads device
// memory on the host, so all of them can be captured. A launch is chosen from the arguments' values
// and the formats packed so far, so a graph may use only matrices that were packed before it.
class CudaDevice : public Device {
 public:
  struct Memory {
    uint64_t total_bytes = 0;
    uint64_t free_bytes = 0;
  };
  virtual absl::StatusOr<Memory> memory() const = 0;

  // How many jobs the libraries have taken.
  virtual uint64_t library_jobs() const = 0;

  // The device queues everything on this one stream. Work on another must be joined to it before
  // its memory is freed.
  virtual CUstream_st* stream() = 0;

  // Records what `queue_work` queues, without running it. It must not upload, download or wait.
  virtual absl::StatusOr<std::unique_ptr<CudaGraph>> Capture(
      const std::function<absl::Status()>& queue_work) = 0;
  // May be called from any thread.
  virtual bool capturing() const = 0;

  // Ends a leg of the queued work, and waits until the one before it has run. At most two legs are
  // then ever pending. A graph that records this does the same in each replay. Other streams must
  // have been joined.
  virtual void EndLeg() = 0;

  // Whoever queues work on stream() without the device does so inside a DeviceWatch::Call.
  virtual DeviceWatch& watch() = 0;

  // Work on the stream may be waiting for a peer that is dead, so each wait polls, calls `watchdog`
  // in between, and gives up with its error. A capture or a replay does not begin against it. That
  // error does not stay with the device; the caller unblocks the stream, and synchronises again.
  // Null removes it. Returns the one that it replaces.
  //
  // The driver may still block in any launch until earlier work has run. Only another thread can
  // end that, by unblocking the stream.
  virtual std::function<absl::Status()> SetWatchdog(std::function<absl::Status()> watchdog) = 0;
};

struct CudaOptions {
  int ordinal = 0;
  // Keeps Device's batch invariance. Without it, a multiply may choose its reduction order by the
  // number of rows.
  bool deterministic = false;
  // If given, it must outlive the device.
  DeviceWatch* watch = nullptr;
  // They take the jobs that suit them, unchecked: see trial/trial.h. A deterministic device
  // ignores them, and any other those that its card cannot run.
  std::vector<Library> libraries;
};

// At least one, or else an error that says why none can be used, and what to do about it.
absl::StatusOr<int> CountCudaDevices();

// It must be used on the thread that made it.
absl::StatusOr<std::unique_ptr<CudaDevice>> MakeCudaDevice(const CudaOptions& options);

}  // namespace conclave::kernels
