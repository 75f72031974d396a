// The NCCL communicators of a group, and which of them a transfer takes.
//
// A collective goes round a ring that passes through each machine in turn. It starts inside a row's
// own machine and so mostly ends there too: on m machines a row crosses the network nearly m times.
// A ring also takes a step for each rank. So from three equal machines on, a collective has two
// stages: one along a rail, which is a rank of each machine, and one inside the machine. A row then
// crosses m - 1 times, for one more kernel.
#pragma once

#include <chrono>
#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "kernels/cuda/exchange/nccl_group.h"
#include "worker/exchange/communicator.h"

namespace conclave::worker {

// Gives each rank its entry of `sent` over the host's link, and fills `received`.
absl::Status TradeOnHost(Communicator& communicator, std::span<const std::byte> sent,
                         std::span<std::byte> received);

// The calls that NcclGroup also has mean the same here.
class NcclLinks {
 public:
  explicit NcclLinks(const kernels::cuda::NcclGroup::Watchdog& watchdog)
      : whole_(watchdog), rail_(watchdog), machine_(watchdog) {}

  // Every rank calls it, with the id that the first one made and the name of its own machine.
  absl::Status Join(const std::string& id, const std::string& host, Communicator& communicator);

  int remote_peers() const { return remote_peers_; }
  // Which of a collective's parts is that rank's.
  int PartOf(int rank) const { return parts_[rank]; }

  absl::Status AllToAll(std::span<const kernels::cuda::DeviceTransfer> transfers,
                        CUstream_st* stream) {
    return whole_.AllToAll(transfers, stream);
  }
  absl::Status AllGather(std::span<std::byte> all, CUstream_st* stream);
  absl::Status ReduceScatter(std::span<std::byte> all, kernels::cuda::Terms terms,
                             CUstream_st* stream);

  bool left_call_unfinished() const;
  absl::Status Health() const;
  void Abort();
  bool AwaitAborted(std::chrono::milliseconds patience) const;

 private:
  // The parts of a rail's ranks lie together.
  std::span<std::byte> OfOwnRail(std::span<std::byte> all) const;

  kernels::cuda::NcclGroup whole_;
  kernels::cuda::NcclGroup rail_;
  kernels::cuda::NcclGroup machine_;
  int rails_ = 0;  // 0 if collectives have one stage
  int own_rail_ = 0;
  int remote_peers_ = 0;
  std::vector<int> parts_;
};

}  // namespace conclave::worker
