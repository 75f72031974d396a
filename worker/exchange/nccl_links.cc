#include "worker/exchange/nccl_links.h"

#include <algorithm>
#include <array>
#include <functional>
#include <numeric>

#include "base/status.h"

namespace conclave::worker {
namespace {

constexpr int kFewestMachinesForStages = 3;

// Every rank's `own`, which must all have one length.
absl::StatusOr<std::vector<std::string>> ShareOnHost(Communicator& communicator,
                                                     const std::string& own) {
  std::string sent;
  for (int rank = 0; rank < communicator.size(); ++rank) sent += own;
  std::string received = sent;
  RETURN_IF_ERROR(TradeOnHost(communicator, std::as_bytes(std::span(sent)),
                              std::as_writable_bytes(std::span(received))));
  std::vector<std::string> all(communicator.size());
  for (size_t rank = 0; rank < all.size(); ++rank) {
    all[rank] = received.substr(rank * own.size(), own.size());
  }
  return all;
}

// The ranks of each machine.
absl::StatusOr<std::vector<std::vector<int>>> FindMachines(const std::string& host,
                                                           Communicator& communicator) {
  ASSIGN_OR_RETURN(
      const std::vector<std::string> hosts,
      ShareOnHost(communicator, fmt::format("{:016x}", std::hash<std::string>()(host))));
  std::vector<std::vector<int>> machines;
  for (int rank = 0; rank < communicator.size(); ++rank) {
    const auto known = std::ranges::find(
        machines, hosts[rank], [&](const std::vector<int>& ranks) { return hosts[ranks.front()]; });
    (known == machines.end() ? machines.emplace_back() : *known).push_back(rank);
  }
  return machines;
}

// Every rank joins one group, of `size` ranks, whose first one is `leader` of the communicator.
absl::Status JoinPart(kernels::cuda::NcclGroup& group, int leader, int rank, int size,
                      size_t id_bytes, Communicator& communicator) {
  std::string id(id_bytes, '\0');
  if (rank == 0) {
    ASSIGN_OR_RETURN(id, kernels::cuda::NewNcclId());
  }
  ASSIGN_OR_RETURN(const std::vector<std::string> ids, ShareOnHost(communicator, id));
  return group.Join(ids[leader], rank, size);
}

}  // namespace

absl::Status TradeOnHost(Communicator& communicator, std::span<const std::byte> sent,
                         std::span<std::byte> received) {
  const size_t each = sent.size() / communicator.size();
  std::vector<Transfer> transfers(communicator.size());
  for (size_t rank = 0; rank < transfers.size(); ++rank) {
    transfers[rank] = {sent.subspan(rank * each, each), received.subspan(rank * each, each)};
  }
  const Transfer& own = transfers[communicator.rank()];
  std::ranges::copy(own.send, own.receive.begin());
  RETURN_IF_ERROR(communicator.BeginAllToAll(transfers));
  return communicator.FinishAllToAll();
}

absl::Status NcclLinks::Join(const std::string& id, const std::string& host,
                             Communicator& communicator) {
  ASSIGN_OR_RETURN(const std::vector<std::vector<int>> machines, FindMachines(host, communicator));
  RETURN_IF_ERROR(whole_.Join(id, communicator.rank(), communicator.size()));
  parts_.resize(communicator.size());
  std::iota(parts_.begin(), parts_.end(), 0);

  const int count = static_cast<int>(machines.size());
  const int each = static_cast<int>(machines.front().size());
  const bool has_stages =
      count >= kFewestMachinesForStages && each > 1 &&
      std::ranges::all_of(machines, [&](const auto& ranks) { return std::ssize(ranks) == each; });
  int own_machine = 0;
  for (int machine = 0; machine < count; ++machine) {
    for (int rail = 0; const int rank : machines[machine]) {
      if (has_stages) parts_[rank] = rail * count + machine;
      if (rank == communicator.rank()) {
        own_machine = machine;
        own_rail_ = rail;
      }
      ++rail;
    }
  }
  remote_peers_ = communicator.size() - static_cast<int>(machines[own_machine].size());
  if (!has_stages) return absl::OkStatus();
  rails_ = each;
  RETURN_IF_ERROR(
      JoinPart(rail_, machines.front()[own_rail_], own_machine, count, id.size(), communicator));
  return JoinPart(machine_, machines[own_machine].front(), own_rail_, each, id.size(),
                  communicator);
}

std::span<std::byte> NcclLinks::OfOwnRail(std::span<std::byte> all) const {
  const size_t bytes = all.size() / rails_;
  return all.subspan(own_rail_ * bytes, bytes);
}

absl::Status NcclLinks::AllGather(std::span<std::byte> all, CUstream_st* stream) {
  if (all.empty()) return absl::OkStatus();
  if (rails_ == 0) return whole_.AllGather(all, stream);
  RETURN_IF_ERROR(rail_.AllGather(OfOwnRail(all), stream));
  return machine_.AllGather(all, stream);
}

absl::Status NcclLinks::ReduceScatter(std::span<std::byte> all, kernels::cuda::Terms terms,
                                      CUstream_st* stream) {
  if (all.empty()) return absl::OkStatus();
  if (rails_ == 0) return whole_.ReduceScatter(all, terms, stream);
  RETURN_IF_ERROR(machine_.ReduceScatter(all, terms, stream));
  return rail_.ReduceScatter(OfOwnRail(all), terms, stream);
}

bool NcclLinks::left_call_unfinished() const {
  return whole_.left_call_unfinished() || rail_.left_call_unfinished() ||
         machine_.left_call_unfinished();
}

absl::Status NcclLinks::Health() const {
  RETURN_IF_ERROR(whole_.Health());
  RETURN_IF_ERROR(rail_.Health());
  return machine_.Health();
}

// Each has a thread of its own, so an abort that waits for the stream holds up no other.
void NcclLinks::Abort() {
  for (kernels::cuda::NcclGroup* group : {&whole_, &rail_, &machine_}) group->Abort();
}

bool NcclLinks::AwaitAborted(std::chrono::milliseconds patience) const {
  const auto until = std::chrono::steady_clock::now() + patience;
  return std::ranges::all_of(std::array{&whole_, &rail_, &machine_}, [&](const auto* group) {
    return group->AwaitAborted(
        std::chrono::ceil<std::chrono::milliseconds>(until - std::chrono::steady_clock::now()));
  });
}

}  // namespace conclave::worker
