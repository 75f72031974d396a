// NCCL takes its sizes from the host, but routing happens on the device. A small step is therefore
// padded: every rank gathers every row, a reduce-scatter brings the outputs home, and nothing
// waits. A large one reads the real counts back, trades them over the host's communicator, and
// sends each row only to the ranks that need it.
//
// The dispatch has a stream of its own, so that the device computes while the rows travel.

#include "worker/exchange/nccl_exchange.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/status.h"
#include "kernels/arena.h"
#include "kernels/cuda/exchange/exchange_kernels.h"
#include "worker/cache/cache_layout.h"
#include "worker/exchange/nccl_links.h"
#include "worker/exchange/side_stream.h"

namespace conclave::worker {
namespace {

using kernels::Rows;
using kernels::cuda::DispatchCounts;
using kernels::cuda::RecordFormat;
using kernels::cuda::Records;
using kernels::cuda::Returns;
using kernels::cuda::Terms;

// An abort takes about a second, unless it is waiting for a peer.
constexpr std::chrono::seconds kAbortPatience{2};

// NCCL posts each transfer over the network to a pool. An abort or a network error stops the thread
// that empties it, and a post to a full pool then spins for ever, with the stream behind it. So no
// more is ever queued than the pool can hold: two legs of padded layers, the draft passes between
// two steps, and the last combine of a step with exact counts, whose other layers have each waited.
int LayersInALeg(int remote_peers) {
  constexpr int kPoolOperations = 2048;
  // A send and a receive: on each channel of two collectives, or on two channels to a peer.
  constexpr int kOperationsPerPaddedLayer = 4 * kernels::cuda::kNcclChannels;
  constexpr int kOperationsPerPeer = 4;
  constexpr int kMostDraftPasses = kMaxUncommittedTokens;
  const int room = kPoolOperations - kOperationsPerPeer * remote_peers;
  return (room / kOperationsPerPaddedLayer - kMostDraftPasses) / 2;
}

std::span<std::byte> BytesOf(const Records& records) {
  return {records.data, records.at(records.count)};
}

std::span<std::byte> BytesOf(Rows rows) {
  return {static_cast<std::byte*>(rows.data),
          static_cast<std::byte*>(rows.slice(rows.count, 0).data)};
}

class NcclExchange final : public ExpertExchange {
 public:
  NcclExchange(const ExchangeSetup& setup, const NcclExchangeOptions& options,
               kernels::CudaDevice& device)
      : setup_(setup),
        options_(options),
        device_(device),
        memory_(device, kernels::Device::Usage::kGrowing),
        // NCCL's own thread adds to a graph that is being captured, so the capture must not end
        // before that wait does. With buffer registration off, it needs no peer.
        links_([this] { return device_.capturing() ? absl::OkStatus() : CheckEpoch(); }),
        sent_(size()),
        received_(size()),
        transfers_(size()) {}

  ~NcclExchange() override {
    Drain();
    // The next epoch's communicator has a use for this one's memory.
    if (!links_.AwaitAborted(kAbortPatience)) {
      spdlog::warn("NCCL keeps the last epoch's buffers until a hung peer exits; going on");
    }
    const kernels::DeviceWatch::Call call(device_.watch());
    dispatch_stream_.reset();
  }

  void Cancel() override {
    cancelled_ = true;
    device_.watch().set_waits_for_peers(false);
    // Nothing waits for a peer during a capture, and the watchdog keeps its graph from running.
    if (!device_.capturing()) links_.Abort();
  }

  // It has no deadline. A card that does not drain once it is released has hung, and the worker's
  // monitor says so.
  void Drain() override {
    if (std::exchange(drained_, true)) return;
    Cancel();
    device_.SetWatchdog(nullptr);
    // The abort begins by joining the thread that may yet queue that call.
    if (links_.left_call_unfinished()) links_.AwaitAborted(kAbortPatience);
    // What was queued behind an aborted transfer still runs, and uses the buffers. The first wait
    // may only hand over an earlier interruption. A broken device fails later waits too, so its
    // error is not lost.
    for (int wait = 0; wait < 2; ++wait) {
      const kernels::DeviceWatch::Call call(device_.watch());
      if (dispatch_stream_) dispatch_stream_->Join(device_.stream()).IgnoreError();
      device_.Synchronize().IgnoreError();
    }
  }

  absl::Status Allocate() {
    RETURN_IF_ERROR(kernels::cuda::LoadNccl());
    if (rank() == 0) {
      ASSIGN_OR_RETURN(id_, kernels::cuda::NewNcclId());
    }
    const kernels::DeviceWatch::Call call(device_.watch());
    ASSIGN_OR_RETURN(dispatch_stream_, SideStream::Create());
    ASSIGN_OR_RETURN(buffers_, TakeNcclBuffers(setup_.limits, options_, memory_));
    size_t most_experts = 0;
    for (const std::vector<int32_t>& ranks : setup_.placement) {
      RETURN_IF_ERROR(AddLayer(ranks));
      most_experts = std::max(most_experts, ranks.size());
    }
    ASSIGN_OR_RETURN(slice_offsets_, memory_.Take<int32_t>(most_experts + 1));
    std::vector<int32_t> indices(static_cast<size_t>(setup_.limits.max_rows) *
                                 setup_.limits.per_row);
    std::iota(indices.begin(), indices.end(), 0);
    kernels::Upload(device_, indices, buffers_.indices);
    kernels::Upload(device_, std::vector<float>(indices.size(), 1), buffers_.ones);
    return absl::OkStatus();
  }

  std::string rendezvous() const override { return id_; }

  absl::Status Connect(const std::string& leader_rendezvous) override {
    // A card that has hung shows it here, where no peer can be the cause.
    RETURN_IF_ERROR(device_.Synchronize());
    RestartClock();
    RETURN_IF_ERROR(links_.Join(leader_rendezvous, options_.host, setup_.communicator));
    device_.watch().set_waits_for_peers(true);
    device_.SetWatchdog([this] {
      RETURN_IF_ERROR(CheckEpoch());
      return links_.Health();
    });
    // NCCL connects two ranks, or a ring, on first use, which must not be during a capture. This
    // also finds an unreachable peer before any request does.
    constexpr size_t kGreetingBytes = 16;  // no record is shorter
    const std::span greetings(buffers_.incoming, size() * kGreetingBytes);
    for (int peer = 0; peer < size(); ++peer) {
      transfers_[peer] = {{buffers_.outgoing, kGreetingBytes},
                          greetings.subspan(peer * kGreetingBytes, kGreetingBytes)};
    }
    RETURN_IF_ERROR(links_.AllToAll(transfers_, device_.stream()));
    RETURN_IF_ERROR(links_.AllGather(greetings, device_.stream()));
    return device_.Synchronize();
  }

  void BeginStep(std::span<const StepHeader> headers) override {
    headers_ = headers;
    layers_begun_ = 0;
    RestartClock();
    padded_rows_ =
        static_cast<int>(std::ranges::max(headers, {}, &StepHeader::token_count).token_count);
    const ExchangeLimits& limits = setup_.limits;
    const uint64_t row_bytes = widest_record_bytes_ + BytesPerValue(kGpuActivationType) *
                                                          limits.width *
                                                          ReturnsPerRow(limits.per_row);
    // Padding is not worth reading the experts' weights once more for a further slice.
    const bool is_small =
        padded_rows_ <= kSmallStepRows || int64_t{padded_rows_} * size() <= rows_in_a_slice();
    exact_ = !is_small || padded_rows_ * row_bytes * (size() - 1) > options_.max_padded_bytes;
  }

  bool waits_for_device() const override { return exact_; }

  absl::Status Dispatch(const MoeCall& call) override {
    CONCLAVE_CHECK(call.rows.type == kGpuActivationType);
    const kernels::DeviceWatch::Call watched(device_.watch());
    format_ = {call.routing.per_row, call.rows.width, layers_[call.layer].sends_float8};
    done_ = {};
    return exact_ ? DispatchExactly(call) : DispatchPadded(call);
  }

  // A slice is all that came from some neighbouring ranks, so no row is in two.
  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) override {
    const kernels::DeviceWatch::Call watched(device_.watch());
    const bool is_first = done_.senders == 0;
    if (is_first) RETURN_IF_ERROR(dispatch_stream_->Join(device_.stream()));
    const int64_t most_slots = rows_in_a_slice() * format_.per_row;
    DispatchCounts taken;
    int assignments = 0;
    for (int& next = done_.senders; next < size(); ++next) {
      if (taken.slots + received_[next].slots > most_slots) break;
      taken.records += received_[next].records;
      taken.slots += received_[next].slots;
      assignments += exact_ ? TokensOf(next) * format_.per_row : received_[next].slots;
    }
    slice_ = {.records = Records{buffers_.incoming, 0, format_}.slice(done_.records, taken.records),
              .rows = RowsAt(buffers_.arrived, 0).slice(done_.records, taken.records),
              .groups = {.experts = call.experts,
                         .offsets = is_first ? call.offsets : slice_offsets_,
                         .source_rows = buffers_.source_rows,
                         .slots = buffers_.slots,
                         .absent_assignments = assignments - taken.slots},
              .max_slots = taken.slots,
              .ordinals = buffers_.ordinals,
              .total_offsets = is_first ? nullptr : call.offsets};
    done_.records += taken.records;
    kernels::cuda::UnpackRecords(device_.stream(), layers_[call.layer].owners, slice_);
    return GroupedRows{slice_.rows, slice_.groups, taken.slots, done_.senders == size()};
  }

  absl::Status Combine(const MoeCall& call, Rows outputs, float scale, Rows sums) override {
    const kernels::DeviceWatch::Call watched(device_.watch());
    const Returns one_by_one = exact_ ? Returns::kEachSlot : Returns::kEachAssignment;
    const int added = ReturnsOf({slice_.records.count, slice_.max_slots});
    const Rows returns = RowsAt(buffers_.returns, done_.returns + added);
    kernels::cuda::PackReturns(device_.stream(), slice_, outputs,
                               options_.deterministic ? one_by_one : Returns::kSumOfEachRecord,
                               returns.slice(done_.returns, added));
    done_.returns += added;
    if (done_.senders < size()) return absl::OkStatus();

    kernels::Routing routing = call.routing;
    if (!options_.deterministic) routing.weights = buffers_.ones;
    if (exact_) {
      ASSIGN_OR_RETURN(const Rows returned, ReturnExactly(returns));
      const kernels::cuda::DispatchPlan& plan = buffers_.plan;
      device_.CombineExperts(returned, options_.deterministic ? plan.slots : plan.records, routing,
                             scale, sums);
      return absl::OkStatus();
    }
    // An assignment has one output and otherwise zeros, so adding their bytes changes no bit.
    RETURN_IF_ERROR(links_.ReduceScatter(BytesOf(returns),
                                         options_.deterministic ? Terms::kBytes : Terms::kBfloat16,
                                         device_.stream()));
    routing.per_row = ReturnsPerRow(routing.per_row);
    const int own = padded_rows_ * routing.per_row;
    device_.CombineExperts(returns.slice(links_.PartOf(rank()) * own, own), buffers_.indices,
                           routing, scale, sums);
    return absl::OkStatus();
  }

  // A rank that has aborted, or whose kernels failed, may still have sent something. Only one that
  // finished its step takes part in this round, whose contents do not matter.
  absl::Status ConfirmStep() override { return TradeCounts(); }

 private:
  struct Layer {
    kernels::cuda::ExpertOwners owners;
    bool sends_float8 = false;
    bool is_first = false;  // of those that have experts
  };

  // What a layer's slices have taken so far.
  struct Progress {
    int senders = 0;
    int records = 0;
    int returns = 0;
  };

  int rank() const { return setup_.communicator.rank(); }
  int size() const { return setup_.communicator.size(); }
  int64_t rows_in_a_slice() const { return RowsInASlice(size(), setup_.limits.max_rows); }
  int ReturnsPerRow(int per_row) const { return options_.deterministic ? per_row : 1; }
  int TokensOf(int peer) const { return static_cast<int>(headers_[peer].token_count); }

  Rows RowsAt(std::byte* data, int count) const {
    return {data, count, format_.width, kGpuActivationType};
  }

  // How many rows go back to the rank that sent this.
  int ReturnsOf(DispatchCounts counts) const {
    if (!options_.deterministic) return counts.records;
    return exact_ ? counts.slots : counts.records * format_.per_row;
  }

  absl::Status AddLayer(const std::vector<int32_t>& ranks) {
    const size_t index = layers_.size();
    Layer& layer = layers_.emplace_back();
    if (ranks.empty()) return absl::OkStatus();
    std::vector<int32_t> held;
    for (int expert = 0; expert < std::ssize(ranks); ++expert) {
      if (ranks[expert] == rank()) held.push_back(expert);
    }
    layer.owners = {.experts = static_cast<int>(ranks.size()),
                    .held_count = static_cast<int>(held.size()),
                    .rank = rank(),
                    .group_size = size()};
    ASSIGN_OR_RETURN(layer.owners.ranks, memory_.Copy(ranks));
    ASSIGN_OR_RETURN(layer.owners.held, memory_.Copy(held));
    layer.sends_float8 =
        !options_.deterministic && !options_.float8_layers.empty() && options_.float8_layers[index];
    layer.is_first = widest_record_bytes_ == 0;
    const RecordFormat format{setup_.limits.per_row, setup_.limits.width, layer.sends_float8};
    widest_record_bytes_ = std::max(widest_record_bytes_, format.bytes());
    return absl::OkStatus();
  }

  // A step's first leg begins at its first layer, since the step before may be in flight. A draft
  // pass begins none: it is so short that the host would lose its lead.
  void KeepToLegs(const Layer& layer) {
    const int before = layers_begun_++;
    if (links_.remote_peers() == 0 || (before == 0 && !layer.is_first)) return;
    if (before % LayersInALeg(links_.remote_peers()) == 0) device_.EndLeg();
  }

  absl::Status DispatchPadded(const MoeCall& call) {
    KeepToLegs(layers_[call.layer]);
    for (int peer = 0; peer < size(); ++peer) {
      received_[links_.PartOf(peer)] = {padded_rows_, TokensOf(peer) * format_.per_row};
    }
    const Records all{buffers_.incoming, size() * padded_rows_, format_};
    kernels::cuda::PackRecords(device_.stream(), call.rows, call.routing,
                               all.slice(links_.PartOf(rank()) * padded_rows_, padded_rows_));
    RETURN_IF_ERROR(dispatch_stream_->Fork(device_.stream()));
    return links_.AllGather(BytesOf(all), dispatch_stream_->get());
  }

  absl::Status DispatchExactly(const MoeCall& call) {
    const Records outgoing{.data = buffers_.outgoing, .format = format_};
    const Records incoming{.data = buffers_.incoming, .format = format_};
    kernels::cuda::PlanDispatch(device_.stream(), layers_[call.layer].owners, call.rows.count,
                                call.routing, buffers_.plan);
    kernels::Download(device_, buffers_.plan.totals, std::span(sent_));
    RETURN_IF_ERROR(device_.Synchronize());
    // It runs while the hosts trade.
    kernels::cuda::PackPlannedRecords(device_.stream(), call.rows, call.routing,
                                      buffers_.plan.records, outgoing);
    RETURN_IF_ERROR(TradeCounts());
    for (int peer = 0, sent = 0, received = 0; peer < size(); ++peer) {
      const auto [records, slots] = received_[peer];
      if (records < 0 || records > TokensOf(peer) || slots < records ||
          slots > records * format_.per_row) {
        return Internal("group rank {} announced {} rows in a step of {}", peer, records,
                        TokensOf(peer));
      }
      transfers_[peer] = {BytesOf(outgoing.slice(sent, sent_[peer].records)),
                          BytesOf(incoming.slice(received, records))};
      sent += sent_[peer].records;
      received += records;
    }
    RETURN_IF_ERROR(dispatch_stream_->Fork(device_.stream()));
    return links_.AllToAll(transfers_, dispatch_stream_->get());
  }

  absl::Status TradeCounts() {
    return TradeOnHost(setup_.communicator, std::as_bytes(std::span(sent_)),
                       std::as_writable_bytes(std::span(received_)));
  }

  // Returns the rows that come back, in the order of the plan.
  absl::StatusOr<Rows> ReturnExactly(Rows returns) {
    Rows returned = RowsAt(buffers_.outgoing, 0);
    for (int peer = 0, left = 0; peer < size(); ++peer) {
      const Rows leaving = returns.slice(left, ReturnsOf(received_[peer]));
      const Rows arriving = returned.slice(returned.count, ReturnsOf(sent_[peer]));
      transfers_[peer] = {BytesOf(leaving), BytesOf(arriving)};
      left += leaving.count;
      returned.count += arriving.count;
    }
    RETURN_IF_ERROR(links_.AllToAll(transfers_, device_.stream()));
    return returned;
  }

  void RestartClock() { deadline_ = std::chrono::steady_clock::now() + setup_.timeout; }

  // A step may be queued behind another, whose time it must not be charged. So the clock also
  // starts anew whenever the card has finished more layers.
  absl::Status CheckEpoch() {
    if (cancelled_) return Cancelled("the epoch ended");
    const uint32_t mark = device_.watch().mark();
    if (std::exchange(seen_mark_, mark) != mark) RestartClock();
    if (std::chrono::steady_clock::now() < deadline_) return absl::OkStatus();
    return Unavailable("the exchange between GPUs did not finish within {} ms",
                       setup_.timeout.count());
  }

  const ExchangeSetup setup_;
  const NcclExchangeOptions options_;
  kernels::CudaDevice& device_;
  kernels::Arena memory_;
  NcclBuffers buffers_;
  int32_t* slice_offsets_ = nullptr;  // of every slice but the first
  std::vector<Layer> layers_;
  size_t widest_record_bytes_ = 0;
  std::optional<SideStream> dispatch_stream_;
  std::string id_;
  std::atomic<bool> cancelled_ = false;
  bool drained_ = false;
  NcclLinks links_;

  std::span<const StepHeader> headers_;
  std::chrono::steady_clock::time_point deadline_;
  uint32_t seen_mark_ = 0;
  int padded_rows_ = 0;
  bool exact_ = false;
  int layers_begun_ = 0;

  RecordFormat format_;
  Progress done_;
  kernels::cuda::Arrivals slice_;
  std::vector<DispatchCounts> sent_;
  // In the order of the incoming records. In a padded step, the most that they may hold.
  std::vector<DispatchCounts> received_;
  std::vector<kernels::cuda::DeviceTransfer> transfers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeNcclExchange(const ExchangeSetup& setup,
                                                                 const NcclExchangeOptions& options,
                                                                 kernels::CudaDevice& device) {
  RETURN_IF_ERROR(CheckNcclGroupSize(setup.communicator.size()));
  auto exchange = std::make_unique<NcclExchange>(setup, options, device);
  RETURN_IF_ERROR(exchange->Allocate());
  return exchange;
}

}  // namespace conclave::worker
