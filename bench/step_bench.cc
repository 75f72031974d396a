// The host's share of a decode step of 256 sequences: planning, copying the plan as an upload
// does, committing, and queuing the report. No model runs.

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

  // On either device, an upload costs the host one copy.
  void Upload(const StepPlan& plan) {
    CONCLAVE_CHECK(plan.tokens.size() == kSequences);
    staged_ = plan;
  }

  void CommitAndReport() {
    for (int32_t& token : result_.sampled_tokens) token = RandomToken();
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
    CommitAndReport();
  }

  const float repetition_penalty_;
  const int pages_;
  Scheduler scheduler_;
  Outbox outbox_;
  std::minstd_rand random_;
  PassResult result_{.sampled_tokens = std::vector<int32_t>(kSequences)};
  StepPlan staged_;
};

// The order on the CPU, and in any step that was not planned ahead.
void InTurn(benchmark::State& state, float repetition_penalty) {
  SteadyRank rank(static_cast<int>(state.range(0)), repetition_penalty);
  for (auto _ : state) {
    rank.Upload(rank.scheduler().Plan());
    rank.CommitAndReport();
  }
}

// The order on a GPU, which computes all the while.
void Ahead(benchmark::State& state, float repetition_penalty) {
  SteadyRank rank(static_cast<int>(state.range(0)), repetition_penalty);
  rank.scheduler().Plan();
  for (auto _ : state) {
    const StepPlan* next = rank.scheduler().PlanAhead(/*depth=*/0);
    CONCLAVE_CHECK(next != nullptr);
    rank.Upload(*next);
    rank.CommitAndReport();
  }
}

void AtUsualContext(benchmark::internal::Benchmark* cases) {
  cases->ArgName("context")->Arg(1200)->Iterations(kSteps);
  cases->Repetitions(9)->DisplayAggregatesOnly()->Unit(benchmark::kMicrosecond);
}

void AtBothContexts(benchmark::internal::Benchmark* cases) {
  cases->Apply(AtUsualContext)->Arg(12000);
}

BENCHMARK_CAPTURE(InTurn, plain, 1)->Apply(AtBothContexts);
BENCHMARK_CAPTURE(InTurn, penalized, 1.1F)->Apply(AtUsualContext);
BENCHMARK_CAPTURE(Ahead, penalized, 1.1F)->Apply(AtBothContexts);

}  // namespace
}  // namespace conclave::worker
