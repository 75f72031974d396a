// A group that exchanges over the stand-in for NCCL. Each rank is a thread with an emulated GPU of
// its own, and its experts run on the host.
#pragma once

#include <barrier>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "base/narrow_float.h"
#include "kernels/arena.h"
#include "tests/worker/loopback_group.h"
#include "worker/exchange/nccl_environment.h"
#include "worker/exchange/nccl_exchange.h"

namespace conclave::worker {

struct GroupSpec {
  ExchangeLimits limits;
  Placement placement;
  NcclExchangeOptions options;
  int machines = 1;  // the ranks are dealt to them in turn
  std::chrono::milliseconds timeout = std::chrono::seconds(120);
  std::vector<kernels::Library> libraries;
};

// One rank's rows in a layer.
struct Tokens {
  std::vector<float> values;
  std::vector<int32_t> experts;
  std::vector<float> weights;
};

class Rank {
 public:
  Rank(const GroupSpec& spec, Communicator& communicator, int ordinal)
      : spec_(spec),
        device_(kernels::MakeCudaDevice({.ordinal = ordinal, .libraries = spec.libraries}).value()),
        memory_(*device_, kernels::Device::Usage::kGrowing),
        scratch_(nullptr, 0, kGpuActivationType) {
    const ExchangeSetup setup{communicator, spec.placement, spec.limits, spec.timeout};
    exchange = MakeNcclExchange(setup, spec.options, *device_).value();
  }

  kernels::CudaDevice& device() { return *device_; }

  MoeCall Prepare(int layer, const Tokens& tokens) {
    const int experts = static_cast<int>(spec_.placement[layer].size());
    return {*device_,
            scratch_,
            layer,
            experts,
            PutRows(tokens.values),
            {Put(tokens.experts), Put(tokens.weights), spec_.limits.per_row},
            Put(std::vector<int32_t>(experts + 1))};
  }

  kernels::Rows Zeros(int count) {
    const int width = spec_.limits.width;
    return {Put(std::vector<float>(static_cast<size_t>(count) * width)), count, width};
  }

  // Expert e multiplies its input by e + 1. Returns the weighted sums.
  absl::StatusOr<std::vector<float>> RunLayer(
      int layer, const Tokens& tokens, const std::function<void()>& during_dispatch = [] {}) {
    const MoeCall call = Prepare(layer, tokens);
    const kernels::Rows sums = Zeros(call.rows.count);
    RETURN_IF_ERROR(exchange->Dispatch(call));
    during_dispatch();
    slice_slots.clear();
    for (bool done = false; !done;) {
      ASSIGN_OR_RETURN(const GroupedRows slice, exchange->Receive(call));
      slice_slots.push_back(slice.max_slots);
      std::vector<float> outputs(slice.max_slots * spec_.limits.width);
      RETURN_IF_ERROR(Compute(slice, outputs));
      RETURN_IF_ERROR(exchange->Combine(call, PutRows(outputs), 1, sums));
      done = slice.is_last;
    }
    ASSIGN_OR_RETURN(offsets, Get(call.offsets, call.experts + 1));
    return Get(sums.floats(), tokens.values.size());
  }

  template <typename Value>
  Value* Put(const std::vector<Value>& values) {
    return const_cast<Value*>(memory_.Copy(values).value());
  }

  template <typename Value>
  absl::StatusOr<std::vector<Value>> Get(const Value* from, size_t count) {
    // A download that a failed wait leaves behind still needs its destination.
    std::vector<std::byte>& bytes = downloads_.emplace_back(count * sizeof(Value));
    device_->Download(reinterpret_cast<const std::byte*>(from), bytes);
    RETURN_IF_ERROR(device_->Synchronize());
    const auto* values = reinterpret_cast<const Value*>(bytes.data());
    return std::vector(values, values + count);
  }

 private:
  kernels::Rows PutRows(const std::vector<float>& values) {
    const int width = spec_.limits.width;
    const int count = static_cast<int>(values.size() / width);
    std::vector<uint16_t> rounded(values.size());
    std::ranges::transform(values, rounded.begin(), FloatToBfloat16);
    return {Put(rounded), count, width, Encoding::kBfloat16};
  }

  absl::StatusOr<std::vector<float>> GetRow(kernels::Rows rows, int row) {
    ASSIGN_OR_RETURN(const std::vector<uint16_t> rounded,
                     Get(static_cast<uint16_t*>(rows.slice(row, 1).data), rows.width));
    std::vector<float> values(rounded.size());
    std::ranges::transform(rounded, values.begin(), Bfloat16ToFloat);
    return values;
  }

  absl::Status Compute(const GroupedRows& arrived, std::vector<float>& outputs) {
    const kernels::ExpertGroups& groups = arrived.groups;
    ASSIGN_OR_RETURN(const std::vector<int32_t> starts, Get(groups.offsets, groups.experts + 1));
    ASSIGN_OR_RETURN(const std::vector<int32_t> sources, Get(groups.source_rows, starts.back()));
    auto next = outputs.begin();
    for (int expert = 0; expert < groups.experts; ++expert) {
      for (int slot = starts[expert]; slot < starts[expert + 1]; ++slot) {
        ASSIGN_OR_RETURN(const std::vector<float> row, GetRow(arrived.rows, sources[slot]));
        for (const float value : row) *next++ = value * static_cast<float>(expert + 1);
      }
    }
    return absl::OkStatus();
  }

  const GroupSpec spec_;
  std::unique_ptr<kernels::CudaDevice> device_;
  kernels::Arena memory_;
  kernels::ScratchStack scratch_;
  std::vector<std::vector<std::byte>> downloads_;

 public:
  std::unique_ptr<ExpertExchange> exchange;
  // Of the last RunLayer: the room in each slice, and what the statistics read.
  std::vector<int64_t> slice_slots;
  std::vector<int32_t> offsets;
};

// Gloo waits a moment for each pair of ranks, so a large group is slow to close on one thread.
inline void Close(LoopbackGroup& group) {
  group.OnEveryRank([&](Communicator& own) { group.Kill(own.rank()); });
}

// Runs `work` on every rank of a connected group. No rank leaves before all are done.
inline void OnEveryRank(const GroupSpec& spec,
                        const std::function<void(Rank&, Communicator&)>& work) {
  const int size = spec.limits.group_size;
  const int on_each = DivideRoundingUp(size, spec.machines);
  setenv("CONCLAVE_CUDA_HOST_DEVICES", std::to_string(on_each * spec.machines).c_str(), 1);
  setenv("CONCLAVE_CUDA_HOST_APART", std::to_string(on_each).c_str(), 1);
  PrepareNcclEnvironment(/*shares_card=*/false);
  LoopbackGroup group(size);
  group.Connect();
  std::barrier together(size);
  std::string id;
  group.OnEveryRank([&](Communicator& own) {
    const int machine = own.rank() % spec.machines;
    GroupSpec own_spec = spec;
    own_spec.options.host = std::to_string(machine);
    Rank rank(own_spec, own, machine * on_each + own.rank() / spec.machines);
    if (own.rank() == 0) id = rank.exchange->rendezvous();
    together.arrive_and_wait();
    EXPECT_TRUE(IsOk(rank.exchange->Connect(id)));
    together.arrive_and_wait();
    work(rank, own);
    together.arrive_and_wait();
  });
  Close(group);
}

}  // namespace conclave::worker
