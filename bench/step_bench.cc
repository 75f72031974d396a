// The host's share of a steady decode step of 256 sequences: planning, copying the plan as an
// upload does, committing, and queuing the report. No model runs.

#include <chrono>
#include <cstdint>
#include <random>
#include <vector>

#include <benchmark/benchmark.h>

#include "base/status.h"
#include "worker/link/outbox.h"
#include "worker/scheduler/scheduler.h"

namespace conclave::worker {
namespace {

constexpr int kSequences = 256;
constexpr int kBlockTokens = 16;
constexpr int kStopToken = 151645;  // all that are drawn are lower
// The contexts grow with every step, so the number of steps is fixed.
constexpr int kSteps = 256;

// The prompts are distinct, and the cache is full, so that each new page evicts a published one.
class SteadyRank {
 public:
  // `context` is the mean over the steps.
  explicit SteadyRank(int context, float repetition_penalty = 1)
      : repetition_penalty_(repetition_penalty),
        pages_(kSequences * ((context + kSteps) / kBlockTokens + 1)),
        scheduler_(CacheManager({.block_tokens = kBlockTokens, .pools = {{.pages = pages_}}},
                                /*prefix_caching=*/true),
                   {.max_sequences = kSequences, .max_step_tokens = pages_ * kBlockTokens}) {
    Prefill(context + kSteps, 1);
    Prefill(context - kSteps / 2, kSteps + kBlockTokens);
  }

  Scheduler& scheduler() { return scheduler_; }

  const StepResult& Draw() {
    for (int32_t& token : result_.sampled_tokens) token = RandomToken();
    return result_;
  }

  // On either device, an upload costs the host one copy.
  void UploadTables(const StepPlan& plan) {
    const std::vector<int32_t>& table = plan.page_tables.front();
    staged_table_.reserve(pages_);
    staged_table_.assign(table.begin(), table.end());
  }
  void UploadRows(const StepPlan& plan) {
    CONCLAVE_CHECK(plan.tokens.size() == kSequences);
    staged_.tokens = plan.tokens;
    staged_.positions = plan.positions;
    staged_.sequences = plan.sequences;
  }

  void CommitAndReport() {
    scheduler_.Commit(result_);
    control::WorkerMessage message;
    *message.mutable_report() = *scheduler_.TakeReport();
    outbox_.Push(std::move(message));
    CONCLAVE_CHECK(outbox_.Pop()->report().progress_size() == kSequences);
  }

 private:
  int32_t RandomToken() { return static_cast<int32_t>(random_() % kStopToken); }

  // The lengths differ, so that as many sequences complete a block in each step.
  void Prefill(int length, int max_tokens) {
    for (int index = 0; index < kSequences; ++index) {
      control::Submit submit;
      submit.mutable_id()->set_request(index);
      submit.set_prompt_length(length - index % kBlockTokens);
      while (submit.tokens_size() < submit.prompt_length()) submit.add_tokens(RandomToken());
      submit.mutable_decoding()->set_max_tokens(max_tokens);
      submit.mutable_decoding()->set_repetition_penalty(repetition_penalty_);
      submit.mutable_decoding()->add_stop_tokens(kStopToken);
      scheduler_.Add(submit);
    }
    scheduler_.Plan();
    Draw();
    CommitAndReport();
  }

  const float repetition_penalty_;
  const int pages_;
  Scheduler scheduler_;
  Outbox outbox_;
  std::minstd_rand random_;
  StepResult result_{.sampled_tokens = std::vector<int32_t>(kSequences)};
  std::vector<int32_t> staged_table_;
  StepPlan staged_;
};

// The order on the CPU, and in any step that was not planned ahead.
void InTurn(benchmark::State& state, float repetition_penalty) {
  SteadyRank rank(static_cast<int>(state.range(0)), repetition_penalty);
  for (auto _ : state) {
    const StepPlan& plan = rank.scheduler().Plan();
    rank.UploadRows(plan);
    rank.UploadTables(plan);
    rank.Draw();
    rank.CommitAndReport();
  }
}

// The order on a GPU, which is idle only for the part that `exposed` counts.
void Ahead(benchmark::State& state) {
  SteadyRank rank(static_cast<int>(state.range(0)));
  rank.scheduler().Plan();
  std::chrono::duration<double> exposed{};
  for (auto _ : state) {
    const StepPlan* next = rank.scheduler().PlanAhead();
    CONCLAVE_CHECK(next != nullptr);
    rank.UploadTables(*next);
    const StepResult& result = rank.Draw();

    const auto start = std::chrono::steady_clock::now();
    CONCLAVE_CHECK(rank.scheduler().ResolveAhead(result));
    rank.UploadRows(*next);
    exposed += std::chrono::steady_clock::now() - start;

    rank.CommitAndReport();
  }
  state.counters["exposed"] = {exposed.count(), benchmark::Counter::kAvgIterations};
}

void AtUsualContext(benchmark::internal::Benchmark* cases) {
  cases->ArgName("context")->Arg(1200)->Iterations(kSteps);
  cases->Repetitions(9)->DisplayAggregatesOnly()->Unit(benchmark::kMicrosecond);
}

void AtBothContexts(benchmark::internal::Benchmark* cases) {
  cases->Apply(AtUsualContext)->Arg(12000);
}

BENCHMARK_CAPTURE(InTurn, plain, 1)->Apply(AtBothContexts);
// A draw then lists every distinct token of its sequence, and random ones seldom repeat.
BENCHMARK_CAPTURE(InTurn, penalized, 1.1F)->Apply(AtUsualContext);
BENCHMARK(Ahead)->Apply(AtBothContexts);

}  // namespace
}  // namespace conclave::worker
