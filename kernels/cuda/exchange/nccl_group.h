// An NCCL communicator. The library is loaded on first use, so a machine with one GPU, or none,
// does not need it.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

struct CUstream_st;
struct ncclComm;

namespace conclave::kernels::cuda {

inline constexpr int kMaxGroupSize = 256;
// A channel is a block of each of NCCL's kernels, and has buffers for every peer that it reaches.
// NCCL's own default is up to twice this inside a machine.
inline constexpr int kNcclChannels = 16;

// Device memory to exchange with one rank, which may be this one. Both sides must give the same
// sizes.
struct DeviceTransfer {
  std::span<const std::byte> send;
  std::span<std::byte> receive;
};

// What a reduce-scatter adds.
enum class Terms : uint8_t {
  kBfloat16,  // each addition rounds, and their order is NCCL's
  kBytes,     // exact for any type, where only one rank's is not zero
};

// Fails with a message that says what to install if NCCL cannot be loaded.
absl::Status LoadNccl();

// One rank makes it, and all join with it.
absl::StatusOr<std::string> NewNcclId();

// A failure of NCCL's is kUnavailable, and spends the group. Abort may be called from any thread;
// the rest belongs to one.
//
// ncclCommAbort releases the group's kernels at once, but it returns only when every graph that
// captured one is gone, and at times only when every peer on this machine has aborted or exited. So
// it runs on a thread of its own, which may outlive the group.
class NcclGroup {
 public:
  // Called before each transfer and throughout every wait, which it ends by returning an error.
  using Watchdog = std::function<absl::Status()>;

  // For this thread's current device.
  explicit NcclGroup(Watchdog watchdog);
  NcclGroup(const NcclGroup&) = delete;
  NcclGroup& operator=(const NcclGroup&) = delete;
  ~NcclGroup() { Abort(); }

  absl::Status Join(const std::string& id, int rank, int size);

  // Queues one transfer with each rank.
  absl::Status AllToAll(std::span<const DeviceTransfer> transfers, CUstream_st* stream);
  // `all` has an equal part for each rank. A rank gives its own, and gets the others'.
  absl::Status AllGather(std::span<std::byte> all, CUstream_st* stream);
  // The reverse: a rank's own part becomes the sum of what every rank has there.
  absl::Status ReduceScatter(std::span<std::byte> all, Terms terms, CUstream_st* stream);
  // Whether one of those has failed while NCCL's own thread had yet to queue the transfers.
  bool left_call_unfinished() const { return call_unfinished_; }

  // Any failure that queued work has met. A group that was never joined has none.
  absl::Status Health() const;

  // Releases a stream that is waiting for a peer. It does not block, and later calls are cancelled.
  void Abort();
  // Returns whether NCCL has let go of everything, which is after an abort.
  bool AwaitAborted(std::chrono::milliseconds patience) const;

 private:
  struct Handle;

  // Runs `calls` with the communicator, unless it is aborted.
  absl::Status Use(absl::FunctionRef<absl::Status(ncclComm*&)> calls) const;
  // The same, for calls that queue work. It returns once they have.
  absl::Status Queue(absl::FunctionRef<absl::Status(ncclComm*&)> calls);
  absl::StatusOr<bool> IsInProgress(std::string_view doing) const;
  absl::Status WaitUntilQueued() const;

  const Watchdog watchdog_;
  const std::shared_ptr<Handle> handle_;
  int rank_ = 0;
  int size_ = 1;
  bool call_unfinished_ = false;
};

}  // namespace conclave::kernels::cuda
