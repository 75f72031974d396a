// Runs the exchange at DeepSeek-V3's shapes, and prints what it observes as JSON, for
// bench/gpu_counts/topics/exchange.py.

#include <numeric>

#include <fmt/format.h>

#include "cli/flags/serving_flags.h"
#include "tests/cuda_host/nccl_traffic.h"
#include "tests/gpu/exchange_group.h"

namespace conclave::worker {
namespace {

using kernels::cuda_host::NcclTraffic;
using kernels::cuda_host::TakeNcclTraffic;

constexpr int kExperts = 256;
constexpr int kPerRow = 8;
constexpr int kWidth = 7168;
constexpr int kRanksOnAMachine = 8;

GroupSpec GroupOf(int ranks, int max_rows, uint64_t max_padded_mib) {
  std::vector<int32_t> owners(kExperts);
  for (int expert = 0; expert < kExperts; ++expert) owners[expert] = expert * ranks / kExperts;
  return {.limits = {ranks, max_rows, kPerRow, kWidth},
          .placement = {owners},
          .options = {.max_padded_bytes = max_padded_mib << 20, .float8_layers = {true}},
          .machines = DivideRoundingUp(ranks, kRanksOnAMachine)};
}

// Each rank sends one row, which chooses experts of the next rank alone. Prints the bytes that
// moved, for each row.
void PrintTraffic(std::string_view name, const GroupSpec& spec) {
  const int ranks = spec.limits.group_size;
  std::barrier together(ranks);
  std::vector<NcclTraffic> phases;
  OnEveryRank(spec, [&](Rank& rank, Communicator& own) {
    const auto end_phase = [&] {
      CONCLAVE_CHECK(rank.device().Synchronize().ok());
      together.arrive_and_wait();
      if (own.rank() == 0) phases.push_back(TakeNcclTraffic());
      together.arrive_and_wait();
    };
    Tokens tokens{std::vector<float>(kWidth, 1), std::vector<int32_t>(kPerRow),
                  std::vector<float>(kPerRow, 1)};
    std::iota(tokens.experts.begin(), tokens.experts.end(),
              (own.rank() + 1) % ranks * kExperts / ranks);
    const MoeCall call = rank.Prepare(0, tokens);
    const kernels::Rows sums = rank.Zeros(1);
    kernels::Rows outputs = rank.Zeros(kPerRow);
    outputs.type = kGpuActivationType;
    rank.exchange->BeginStep(own.ExchangeHeaders({.token_count = 1}).value());
    end_phase();
    CONCLAVE_CHECK(rank.exchange->Dispatch(call).ok());
    CONCLAVE_CHECK(rank.exchange->Receive(call).value().is_last);
    end_phase();
    CONCLAVE_CHECK(rank.exchange->Combine(call, outputs, 1, sums).ok());
    end_phase();
  });
  CONCLAVE_CHECK(phases.size() == 3);
  const auto each = [&](uint64_t bytes) { return static_cast<double>(bytes) / ranks; };
  fmt::print(R"("{}": {{"out": {}, "back": {}, "network_out": {}, "network_back": {}}}, )", name,
             each(phases[1].bytes), each(phases[2].bytes), each(phases[1].network_bytes),
             each(phases[2].network_bytes));
}

// How many sizes of step, up to the largest that there is room for, make the host wait for counts.
int CountWaitingSteps(const GroupSpec& spec) {
  LoopbackGroup unconnected(spec.limits.group_size);
  Rank rank(spec, unconnected[0], /*ordinal=*/0);
  int waiting = 0;
  for (int rows = 1; rows <= spec.limits.max_rows; ++rows) {
    const std::vector<StepHeader> headers(spec.limits.group_size, {.token_count = rows});
    rank.exchange->BeginStep(headers);
    waiting += rank.exchange->waits_for_device() ? 1 : 0;
  }
  rank.exchange.reset();
  Close(unconnected);
  return waiting;
}

void PrintAll() {
  const uint64_t usual_mib = cli::CoordinatorFlags().max_padded_exchange_mib;
  fmt::print("{{");
  PrintTraffic("exact", GroupOf(2, 1, 0));
  PrintTraffic("padded", GroupOf(32, 1, usual_mib));
  fmt::print(R"("waiting_steps": {}}})", CountWaitingSteps(GroupOf(16, 256, usual_mib)) +
                                             CountWaitingSteps(GroupOf(32, 256, usual_mib)));
}

}  // namespace
}  // namespace conclave::worker

int main() { conclave::worker::PrintAll(); }
