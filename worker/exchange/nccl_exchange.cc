// NCCL takes its sizes from the host, but routing happens on the device. A small step therefore
// sends messages with room for all of a rank's rows, and never waits. A large one reads the real
// counts back, trades them over the host's communicator, and sends exactly those.
//
// The dispatch has a stream of its own, so that the device computes while the rows travel.

#include "worker/exchange/nccl_exchange.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <functional>
#include <limits>
#include <optional>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/status.h"
#include "kernels/arena.h"
#include "kernels/cuda/exchange/exchange_kernels.h"
#include "kernels/cuda/exchange/nccl_group.h"
#include "worker/exchange/side_stream.h"

namespace conclave::worker {
namespace {

using kernels::cuda::DispatchCounts;
using kernels::cuda::RankRanges;

// NCCL posts each transfer over the network to a pool. An abort or a network error stops the thread
// that empties it, and a post to a full pool then spins for ever, with the stream behind it. So no
// more is ever queued than the pool can hold.
constexpr int kProxyPoolOperations = 2048;
// For a peer in a layer: a send and a receive, on two channels each, in dispatch and in combine.
constexpr int kProxyOperationsPerPeer = 8;
// An abort takes about a second, unless it is waiting for a peer.
constexpr std::chrono::seconds kAbortPatience{2};

int LayersInALeg(int remote_peers) {
  if (remote_peers == 0) return std::numeric_limits<int>::max();
  return std::max(1, kProxyPoolOperations / 2 / (kProxyOperationsPerPeer * remote_peers));
}

RankRanges RangesOf(const std::vector<DispatchCounts>& counts, int32_t DispatchCounts::* field) {
  RankRanges ranges;
  for (size_t rank = 0; rank < counts.size(); ++rank) {
    ranges.first[rank + 1] = ranges.first[rank] + counts[rank].*field;
  }
  return ranges;
}

class NcclExchange final : public RowExchange {
 public:
  NcclExchange(const ExchangeSetup& setup, const NcclExchangeOptions& options,
               kernels::CudaDevice& device)
      : setup_(setup),
        options_(options),
        device_(device),
        memory_(device, kernels::Device::Usage::kGrowing),
        // NCCL's own thread adds to a graph that is being captured, so the capture must not end
        // before that wait does. With buffer registration off, it needs no peer.
        group_([this] { return device_.capturing() ? absl::OkStatus() : CheckEpoch(); }),
        sent_(size()),
        received_(size()),
        transfers_(size()),
        host_transfers_(size()) {}

  ~NcclExchange() override {
    Drain();
    // The next epoch's communicator has a use for this one's memory.
    if (!group_.AwaitAborted(kAbortPatience)) {
      spdlog::warn("NCCL keeps the last epoch's buffers until a hung peer exits; going on");
    }
    const kernels::DeviceWatch::Call call(device_.watch());
    dispatch_stream_.reset();
  }

  void Cancel() override {
    cancelled_ = true;
    device_.watch().set_waits_for_peers(false);
    // Nothing waits for a peer during a capture, and the watchdog keeps its graph from running.
    if (!device_.capturing()) group_.Abort();
  }

  // It has no deadline. A card that does not drain once it is released has hung, and the worker's
  // monitor says so.
  void Drain() override {
    if (std::exchange(drained_, true)) return;
    Cancel();
    device_.SetWatchdog(nullptr);
    // The abort begins by joining the thread that may yet queue that call.
    if (group_.left_call_unfinished()) group_.AwaitAborted(kAbortPatience);
    // What was queued behind an aborted transfer still runs, and uses the buffers. The first wait
    // may only hand over an earlier interruption. A broken device fails later waits too, so its
    // error is not lost.
    for (int wait = 0; wait < 2; ++wait) {
      const kernels::DeviceWatch::Call call(device_.watch());
      if (dispatch_stream_) dispatch_stream_->Join().IgnoreError();
      device_.Synchronize().IgnoreError();
    }
  }

  absl::Status Allocate() {
    RETURN_IF_ERROR(kernels::cuda::LoadNccl());
    if (setup_.communicator.rank() == 0) {
      ASSIGN_OR_RETURN(id_, kernels::cuda::NewNcclId());
    }
    const kernels::DeviceWatch::Call call(device_.watch());
    ASSIGN_OR_RETURN(dispatch_stream_, SideStream::Beside(device_.stream()));
    ASSIGN_OR_RETURN(buffers_, TakeNcclBuffers(setup_.limits, options_, memory_));
    for (const std::vector<int32_t>& owners : setup_.placement) {
      ASSIGN_OR_RETURN(owners_.emplace_back(), memory_.Copy(owners));
    }
    return absl::OkStatus();
  }

  std::string rendezvous() const override { return id_; }

  absl::Status Connect(const std::string& leader_rendezvous) override {
    const ExchangeLimits& limits = setup_.limits;
    kernels::Upload(device_,
                    std::vector<float>(static_cast<size_t>(limits.max_rows) * limits.per_row, 1),
                    buffers_.ones);
    // A card that has hung shows it here, where no peer can be the cause.
    RETURN_IF_ERROR(device_.Synchronize());
    RestartClock();
    ASSIGN_OR_RETURN(const int remote_peers, CountRemotePeers());
    layers_in_leg_ = LayersInALeg(remote_peers);
    RETURN_IF_ERROR(group_.Join(leader_rendezvous, setup_.communicator.rank(), size()));
    device_.watch().set_waits_for_peers(true);
    device_.SetWatchdog([this] {
      RETURN_IF_ERROR(CheckEpoch());
      return group_.Health();
    });
    // NCCL connects two ranks when they first exchange, which must not be during a capture. This
    // also finds an unreachable peer before any request does.
    for (int rank = 0; rank < size(); ++rank) {
      transfers_[rank] = {MessageIn(buffers_.outgoing, rank, kernels::cuda::kMessageHeaderBytes),
                          MessageIn(buffers_.incoming, rank, kernels::cuda::kMessageHeaderBytes)};
    }
    RETURN_IF_ERROR(group_.AllToAll(transfers_, device_.stream()));
    return device_.Synchronize();
  }

  void BeginStep(std::span<const StepHeader> headers) override {
    headers_ = headers;
    layers_begun_ = 0;
    RestartClock();
    const ExchangeLimits& limits = setup_.limits;
    const uint64_t most_rows = std::ranges::max(headers, {}, &StepHeader::token_count).token_count;
    const uint64_t row_bytes = kernels::cuda::RecordBytes(limits.per_row, limits.width) +
                               ReturnsPerRow(limits.per_row) * sizeof(float) * limits.width;
    exact_ = most_rows * row_bytes * (size() - 1) > options_.max_padded_bytes;
  }

  bool waits_for_device() const override { return exact_; }

  absl::Status BeginDispatch(int layer, const RoutedRows& own) override {
    const kernels::DeviceWatch::Call call(device_.watch());
    if (layers_begun_ > 0 && layers_begun_ % layers_in_leg_ == 0) device_.EndLeg();
    ++layers_begun_;
    own_ = own;
    layout_ = {.owners = owners_[layer],
               .experts = static_cast<int>(setup_.placement[layer].size()),
               .per_row = own.per_row,
               .width = own.rows.width,
               .rank = setup_.communicator.rank(),
               .group_size = size(),
               .sums_outputs = options_.sums_outputs,
               .message_stride = buffers_.message_stride,
               .values_offset = kernels::cuda::ValuesOffset(own.per_row),
               .record_bytes = kernels::cuda::RecordBytes(own.per_row, own.rows.width)};
    kernels::cuda::PackDispatch(device_.stream(), layout_, own.rows, own.experts, own.weights,
                                buffers_.plan, buffers_.outgoing);
    if (exact_) {
      RETURN_IF_ERROR(TradeCounts());
    } else {
      AssumeFullMessages();
    }
    const auto bytes = [&](const DispatchCounts& counts) {
      return counts.records == 0
                 ? 0
                 : kernels::cuda::kMessageHeaderBytes + counts.records * layout_.record_bytes;
    };
    for (int rank = 0; rank < size(); ++rank) {
      transfers_[rank] = {MessageIn(buffers_.outgoing, rank, bytes(sent_[rank])),
                          MessageIn(buffers_.incoming, rank, bytes(received_[rank]))};
    }
    RETURN_IF_ERROR(dispatch_stream_->Fork());
    return group_.AllToAll(transfers_, dispatch_stream_->get());
  }

  absl::StatusOr<RoutedRows> FinishDispatch() override {
    const kernels::DeviceWatch::Call call(device_.watch());
    RETURN_IF_ERROR(dispatch_stream_->Join());
    const RankRanges records = RangesOf(received_, &DispatchCounts::records);
    kernels::cuda::Arrivals& arrivals = buffers_.arrivals;
    arrivals.rows = {arrivals.rows.data, records.first[size()], layout_.width};
    kernels::cuda::UnpackDispatch(device_.stream(), layout_, buffers_.incoming, records,
                                  RangesOf(received_, &DispatchCounts::returns), arrivals);
    RoutedRows arrived{arrivals.rows, arrivals.experts, layout_.per_row, arrivals.weights};
    if (exact_) {
      arrived.absent_rows = -arrived.rows.count;
      for (const StepHeader& header : headers_) {
        arrived.absent_rows += static_cast<int>(header.token_count);
      }
    }
    return arrived;
  }

  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    const kernels::DeviceWatch::Call call(device_.watch());
    kernels::cuda::PackReturns(device_.stream(), layout_, buffers_.arrivals, computed.rows,
                               computed.slots, buffers_.returns);
    const RankRanges leaving = RangesOf(received_, &DispatchCounts::returns);
    const RankRanges arriving = RangesOf(sent_, &DispatchCounts::returns);
    for (int rank = 0; rank < size(); ++rank) {
      transfers_[rank] = {RangeIn(buffers_.returns, leaving, rank),
                          RangeIn(buffers_.returned, arriving, rank)};
    }
    return group_.AllToAll(transfers_, device_.stream());
  }

  absl::StatusOr<ExpertOutputs> FinishCombine() override {
    const kernels::DeviceWatch::Call call(device_.watch());
    const RankRanges returned = RangesOf(sent_, &DispatchCounts::returns);
    kernels::cuda::LocateReturns(device_.stream(), layout_, own_.rows.count, own_.experts,
                                 buffers_.plan, returned, buffers_.returned_slots);
    return ExpertOutputs{.rows = {buffers_.returned, returned.first[size()], layout_.width},
                         .slots = buffers_.returned_slots,
                         .weights = options_.sums_outputs ? buffers_.ones : nullptr};
  }

  // A rank that has aborted, or whose kernels failed, may still have sent something. Only one that
  // finished its step takes part in this round, whose contents do not matter.
  absl::Status ConfirmStep() override { return TradeOnHost(sent_, received_); }

 private:
  int size() const { return setup_.communicator.size(); }
  int ReturnsPerRow(int per_row) const { return options_.sums_outputs ? 1 : per_row; }

  std::span<std::byte> MessageIn(std::byte* messages, int rank, size_t bytes) const {
    return {messages + rank * buffers_.message_stride, bytes};
  }

  std::span<std::byte> RangeIn(float* rows, const RankRanges& ranges, int rank) const {
    const size_t width = layout_.width;
    return std::as_writable_bytes(
        std::span(rows + ranges.first[rank] * width, rows + ranges.first[rank + 1] * width));
  }

  DispatchCounts MostFrom(int rank) const {
    const auto rows = static_cast<int32_t>(headers_[rank].token_count);
    return {rows, rows * ReturnsPerRow(layout_.per_row)};
  }

  void AssumeFullMessages() {
    for (int rank = 0; rank < size(); ++rank) {
      sent_[rank] = MostFrom(layout_.rank);
      received_[rank] = MostFrom(rank);
    }
  }

  // Gives each rank its entry of `sent`, and fills `received`.
  template <typename Value>
  absl::Status TradeOnHost(const std::vector<Value>& sent, std::vector<Value>& received) {
    for (int rank = 0; rank < size(); ++rank) {
      host_transfers_[rank] = {std::as_bytes(std::span(&sent[rank], 1)),
                               std::as_writable_bytes(std::span(&received[rank], 1))};
    }
    received[setup_.communicator.rank()] = sent[setup_.communicator.rank()];
    RETURN_IF_ERROR(setup_.communicator.BeginAllToAll(host_transfers_));
    return setup_.communicator.FinishAllToAll();
  }

  absl::StatusOr<int> CountRemotePeers() {
    const size_t own = std::hash<std::string>()(options_.host);
    std::vector<size_t> hosts(size());
    const std::vector<size_t> own_for_each(size(), own);
    RETURN_IF_ERROR(TradeOnHost(own_for_each, hosts));
    return size() - static_cast<int>(std::ranges::count(hosts, own));
  }

  absl::Status TradeCounts() {
    kernels::Download(device_, buffers_.plan.totals, std::span(sent_));
    RETURN_IF_ERROR(device_.Synchronize());
    RETURN_IF_ERROR(TradeOnHost(sent_, received_));
    for (int rank = 0; rank < size(); ++rank) {
      const auto [records, returns] = received_[rank];
      if (records < 0 || records > MostFrom(rank).records || returns < records ||
          returns > MostFrom(rank).returns) {
        return Internal("group rank {} announced {} rows in a step of {}", rank, records,
                        MostFrom(rank).records);
      }
    }
    return absl::OkStatus();
  }

  void RestartClock() { deadline_ = std::chrono::steady_clock::now() + setup_.timeout; }

  absl::Status CheckEpoch() const {
    if (cancelled_) return Cancelled("the epoch ended");
    if (std::chrono::steady_clock::now() < deadline_) return absl::OkStatus();
    return Unavailable("the exchange between GPUs did not finish within {} ms",
                       setup_.timeout.count());
  }

  const ExchangeSetup setup_;
  const NcclExchangeOptions options_;
  kernels::CudaDevice& device_;
  kernels::Arena memory_;
  NcclBuffers buffers_;
  std::vector<const int32_t*> owners_;
  std::optional<SideStream> dispatch_stream_;
  std::string id_;
  std::atomic<bool> cancelled_ = false;
  bool drained_ = false;
  kernels::cuda::NcclGroup group_;
  int layers_in_leg_ = 1;

  std::span<const StepHeader> headers_;
  std::chrono::steady_clock::time_point deadline_;
  bool exact_ = false;
  int layers_begun_ = 0;

  RoutedRows own_;
  kernels::cuda::ExchangeLayout layout_;
  // The room in each dispatch message, by rank.
  std::vector<DispatchCounts> sent_;
  std::vector<DispatchCounts> received_;
  std::vector<kernels::cuda::DeviceTransfer> transfers_;
  std::vector<Transfer> host_transfers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<RowExchange>> MakeNcclExchange(const ExchangeSetup& setup,
                                                              const NcclExchangeOptions& options,
                                                              kernels::CudaDevice& device) {
  RETURN_IF_ERROR(CheckNcclGroupSize(setup.communicator.size()));
  auto exchange = std::make_unique<NcclExchange>(setup, options, device);
  RETURN_IF_ERROR(exchange->Allocate());
  return exchange;
}

}  // namespace conclave::worker
