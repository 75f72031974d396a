#include "bench/rank/made_up_peers.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <utility>

#include "base/narrow_float.h"
#include "base/status.h"
#include "kernels/arena.h"
#include "worker/exchange/nccl_buffers.h"

namespace conclave::worker {
namespace {

using kernels::Rows;
using kernels::cuda::Records;
using kernels::cuda::Returns;

class EchoingCommunicator final : public Communicator {
 public:
  explicit EchoingCommunicator(int size) : headers_(size) {}

  int rank() const override { return 0; }
  int size() const override { return static_cast<int>(headers_.size()); }
  std::string rendezvous() const override { return {}; }
  absl::Status Connect(std::span<const std::string> /*rendezvous*/) override { return {}; }

  absl::StatusOr<bool> Sleep() override { return FailedPrecondition("the rank has no work"); }
  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    std::ranges::fill(headers_, own);
    return headers_;
  }

  absl::Status BeginAllToAll(std::span<const Transfer> /*transfers*/) override { return {}; }
  absl::Status FinishAllToAll() override { return {}; }
  void Wake() override {}
  void Cancel() override {}

 private:
  std::vector<StepHeader> headers_;
};

class MadeUpExchange final : public ExpertExchange {
 public:
  MadeUpExchange(const MadeUpPeers& peers, kernels::CudaDevice& device)
      : peers_(peers), device_(device), memory_(device, kernels::Device::Usage::kGrowing) {}

  absl::Status Allocate() {
    const ExchangeLimits& limits = peers_.limits;
    ASSIGN_OR_RETURN(buffers_,
                     TakeNcclBuffers(limits, {.deterministic = peers_.deterministic}, memory_));
    std::vector<int32_t> indices(static_cast<size_t>(limits.max_rows) * limits.per_row);
    std::iota(indices.begin(), indices.end(), 0);
    kernels::Upload(device_, indices, buffers_.indices);
    kernels::Upload(device_, std::vector<float>(indices.size(), 1), buffers_.ones);

    const std::vector<int32_t> ranks = peers_.Owners();
    std::vector<int32_t> held;
    for (int expert = 0; expert < peers_.experts; ++expert) {
      if (ranks[expert] == 0) held.push_back(expert);
    }
    owners_ = {.experts = peers_.experts,
               .held_count = static_cast<int>(held.size()),
               .group_size = size()};
    ASSIGN_OR_RETURN(owners_.ranks, memory_.Copy(ranks));
    ASSIGN_OR_RETURN(owners_.held, memory_.Copy(held));
    return MakeUpRows();
  }

  // The peers' records are written here, so that a step spends no time on them.
  void BeginStep(std::span<const StepHeader> headers) override {
    const auto rows = static_cast<int>(headers.front().token_count);
    CONCLAVE_CHECK(rows >= peers_.rows && rows <= peers_.limits.max_rows);
    if (std::exchange(padded_rows_, rows) == rows) return;
    kernels::Routing routing = {choices_, buffers_.ones, per_row()};
    for (int peer = 1; peer < size(); ++peer, routing.experts += peers_.rows * per_row()) {
      kernels::cuda::PackRecords(device_.stream(), rows_, routing, RecordsOf(peer, 1));
    }
  }

  bool waits_for_device() const override { return false; }

  absl::Status Dispatch(const MoeCall& call) override {
    kernels::cuda::PackRecords(device_.stream(), call.rows, call.routing, RecordsOf(0, 1));
    return absl::OkStatus();
  }

  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) override {
    const Records all = RecordsOf(0, size());
    arrivals_ = {.records = all,
                 .rows = RowsAt(buffers_.arrived, all.count),
                 .groups = {.experts = call.experts,
                            .offsets = call.offsets,
                            .source_rows = buffers_.source_rows,
                            .slots = buffers_.slots},
                 .max_slots = all.count * per_row(),
                 .ordinals = buffers_.ordinals};
    kernels::cuda::UnpackRecords(device_.stream(), owners_, arrivals_);
    return GroupedRows{arrivals_.rows, arrivals_.groups, arrivals_.max_slots};
  }

  absl::Status Combine(const MoeCall& call, Rows outputs, float scale, Rows sums) override {
    kernels::Routing routing = call.routing;
    if (!peers_.deterministic) routing = {routing.experts, buffers_.ones, /*per_row=*/1};
    const int own = padded_rows_ * routing.per_row;
    const Rows returns = RowsAt(buffers_.returns, size() * own);
    kernels::cuda::PackReturns(
        device_.stream(), arrivals_, outputs,
        peers_.deterministic ? Returns::kEachAssignment : Returns::kSumOfEachRecord, returns);
    device_.CombineExperts(returns.slice(0, own), buffers_.indices, routing, scale, sums);
    return absl::OkStatus();
  }

 private:
  int size() const { return peers_.limits.group_size; }
  int per_row() const { return peers_.limits.per_row; }

  Rows RowsAt(void* data, int count) const {
    return {data, count, peers_.limits.width, kGpuActivationType};
  }

  Records RecordsOf(int first_rank, int ranks) const {
    const Records all{.data = buffers_.incoming,
                      .format = {per_row(), peers_.limits.width, peers_.sends_float8}};
    return all.slice(first_rank * padded_rows_, ranks * padded_rows_);
  }

  // All the peers have the same values, but choices of their own.
  absl::Status MakeUpRows() {
    std::vector<uint16_t> values(static_cast<size_t>(peers_.rows) * peers_.limits.width);
    std::mt19937 random;
    std::normal_distribution<float> normal;
    std::ranges::generate(values, [&] { return FloatToBfloat16(normal(random)); });
    ASSIGN_OR_RETURN(uint16_t* const data, memory_.Take<uint16_t>(values.size()));
    kernels::Upload(device_, values, data);
    rows_ = RowsAt(data, peers_.rows);

    std::vector<int32_t> choices(static_cast<size_t>(size() - 1) * peers_.rows * per_row());
    std::ranges::generate(choices, [&, next = 0]() mutable { return next++ % peers_.experts; });
    ASSIGN_OR_RETURN(choices_, memory_.Take<int32_t>(choices.size()));
    kernels::Upload(device_, choices, choices_);
    return absl::OkStatus();
  }

  const MadeUpPeers peers_;
  kernels::CudaDevice& device_;
  kernels::Arena memory_;
  NcclBuffers buffers_;
  kernels::cuda::ExpertOwners owners_;
  Rows rows_;
  int32_t* choices_ = nullptr;  // [peers, rows, per_row]
  int padded_rows_ = 0;
  kernels::cuda::Arrivals arrivals_;
};

}  // namespace

std::unique_ptr<Communicator> MakeEchoingCommunicator(int size) {
  return std::make_unique<EchoingCommunicator>(size);
}

std::vector<int32_t> MadeUpPeers::Owners() const {
  std::vector<int32_t> owners(experts);
  for (int expert = 0; expert < experts; ++expert) owners[expert] = expert % limits.group_size;
  return owners;
}

absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchangeWith(const MadeUpPeers& peers,
                                                                 kernels::CudaDevice& device) {
  const ExchangeLimits& limits = peers.limits;
  if (int64_t{limits.group_size} * limits.max_rows >
      RowsInASlice(limits.group_size, limits.max_rows)) {
    return InvalidArgument("the rows of {} ranks need more than one slice; use fewer ranks",
                           limits.group_size);
  }
  auto exchange = std::make_unique<MadeUpExchange>(peers, device);
  RETURN_IF_ERROR(exchange->Allocate());
  return exchange;
}

}  // namespace conclave::worker
