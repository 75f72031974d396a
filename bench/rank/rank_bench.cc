#include "bench/rank/rank_bench.h"

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/numbers.h>
#include <fmt/format.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "base/status.h"
#include "bench/rank/made_up_context.h"
#include "bench/rank/made_up_peers.h"
#include "cli/flags/serving_flags.h"
#include "kernels/block_float8.h"
#include "worker/step_loop.h"

namespace conclave::worker {
namespace {

// The first runs eagerly, the second is recorded, and the third is still running when the clock
// starts.
constexpr int kUntimedSteps = 3;
// Each stream's share of a step of its prompt. Those steps are planned, but not run.
constexpr int kPromptRows = 16;

struct Options {
  std::string folder;
  int ranks = 0;
  std::string cache_type;
  bool deterministic = false;
  int context = 0;
  int steps = 0;
  std::vector<int> streams;

  // No stream ends while it is timed. Its first token comes with the prompt.
  int max_tokens() const { return 1 + kUntimedSteps + steps + 1; }
};

absl::StatusOr<int> ParseCount(std::string_view name, const std::string& word, int most) {
  int count = 0;
  if (absl::SimpleAtoi(word, &count) && count >= 1 && count <= most) return count;
  return InvalidArgument("{} is {}, but must be from 1 to {}", name, word, most);
}

absl::StatusOr<Options> ParseOptions(const std::vector<std::string>& words) {
  constexpr int kMost = 1 << 24;
  if (words.size() < 7 || (words[3] != "libraries" && words[3] != "deterministic")) {
    return InvalidArgument(
        "expected FOLDER RANKS CACHE_TYPE libraries|deterministic CONTEXT STEPS STREAMS...");
  }
  Options options{
      .folder = words[0], .cache_type = words[2], .deterministic = words[3] == "deterministic"};
  ASSIGN_OR_RETURN(options.ranks, ParseCount("RANKS", words[1], kMost));
  ASSIGN_OR_RETURN(options.context, ParseCount("CONTEXT", words[4], kMost));
  ASSIGN_OR_RETURN(options.steps, ParseCount("STEPS", words[5], kMost));
  for (const std::string& word : std::span(words).subspan(6)) {
    ASSIGN_OR_RETURN(options.streams.emplace_back(), ParseCount("STREAMS", word, kSmallStepRows));
  }
  return options;
}

control::EngineSettings SettingsFor(const Options& options,
                                    const checkpoint::Checkpoint& checkpoint) {
  const cli::CoordinatorFlags defaults;
  const int block = RoundUp(defaults.block_size, LargestCompressionRatio(checkpoint.model()));
  const int streams = std::ranges::max(options.streams);
  control::EngineSettings settings;
  settings.set_checkpoint_fingerprint(checkpoint.fingerprint());
  settings.set_expert_parallel_size(options.ranks);
  settings.set_spare_ranks(0);
  settings.set_deterministic(options.deterministic);
  settings.set_gpu_memory_utilization(defaults.gpu_memory_utilization);
  settings.set_cache_type(options.cache_type);
  settings.set_block_size(block);
  settings.set_kv_cache_tokens(int64_t{streams} *
                               RoundUp(options.context + options.max_tokens(), block));
  settings.set_max_num_seqs(streams);
  settings.set_max_num_batched_tokens(streams * kPromptRows);
  settings.mutable_scheduling()->set_policy(control::Scheduling::POLICY_FCFS);
  settings.mutable_scheduling()->set_long_prefill_token_threshold(kPromptRows);
  return settings;
}

// What the steps so far have given.
struct Totals {
  absl::Status Add(const control::StepReport& report) {
    for (const control::Progress& progress : report.progress()) {
      if (!progress.error().empty()) return Internal("{}", progress.error());
      tokens += progress.tokens_size();
    }
    for (const int experts : report.active_experts()) distinct_experts += experts;
    layers += report.active_experts_size();
    return absl::OkStatus();
  }

  int64_t tokens = 0;
  double distinct_experts = 0;
  double layers = 0;  // that have experts
};

absl::StatusOr<Totals> RunSteps(int steps, StepLoop& loop, Engine& engine) {
  Totals totals;
  for (int step = 0; step < steps; ++step) {
    RETURN_IF_ERROR(loop.Run([] {}));
    RETURN_IF_ERROR(totals.Add(engine.TakeReport().value_or(control::StepReport())));
  }
  return totals;
}

absl::Status Measure(const Options& options, const MadeUpPeers& peers, Engine& engine) {
  auto& device = dynamic_cast<kernels::CudaDevice&>(engine.backend().device());
  RETURN_IF_ERROR(StartStreams({peers.rows, options.context, options.max_tokens()}, engine));
  const std::unique_ptr<Communicator> communicator = MakeEchoingCommunicator(options.ranks);
  ASSIGN_OR_RETURN(const std::unique_ptr<ExpertExchange> exchange, MakeExchangeWith(peers, device));
  StepLoop loop({}, engine, *communicator, *exchange);
  RETURN_IF_ERROR(RunSteps(kUntimedSteps, loop, engine).status());
  engine.watch().tally.Take();

  const auto start = std::chrono::steady_clock::now();
  ASSIGN_OR_RETURN(const Totals totals, RunSteps(options.steps, loop, engine));
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  CONCLAVE_CHECK(totals.tokens == int64_t{options.steps} * peers.rows);

  const control::StepStatistics statistics = engine.watch().tally.Take();
  double assignments = 0;
  for (const auto& expert : statistics.expert_rows()) {
    assignments += static_cast<double>(expert.rows());
  }
  fmt::print(R"({{"streams": {}, "step_seconds": {}, "assignments": {}, "distinct_experts": {}, )"
             R"("device": "{}"}})"
             "\n",
             peers.rows, time.count() / options.steps, assignments / totals.layers,
             totals.distinct_experts / totals.layers, device.description());
  std::fflush(stdout);
  return absl::OkStatus();
}

absl::Status BenchRank(const std::vector<std::string>& words) {
  ASSIGN_OR_RETURN(const Options options, ParseOptions(words));
  ASSIGN_OR_RETURN(auto checkpoint, checkpoint::Checkpoint::OpenDummy(options.folder));
  const model::ModelDescription& model = checkpoint->model();
  const model::MoeSpec* const moe = model.layers.back().moe();
  if (moe == nullptr) return InvalidArgument("the model's last layer has no experts");
  if (options.context + options.max_tokens() > model.max_positions) {
    return InvalidArgument("CONTEXT and STEPS exceed the model's {} positions",
                           model.max_positions);
  }
  const MatrixFormat format = checkpoint->Format({model::kUp, model.main_layers() - 1, 0});
  MadeUpPeers peers{.experts = moe->experts,
                    .deterministic = options.deterministic,
                    .sends_float8 = !options.deterministic && kernels::IsBlockFloat8(format)};
  const control::EngineSettings settings = SettingsFor(options, *checkpoint);

  StepWatch watch;
  ASSIGN_OR_RETURN(auto backend, MakeCudaBackend({}, settings, *checkpoint, watch.device));
  ASSIGN_OR_RETURN(const std::unique_ptr<Engine> engine,
                   Engine::Load(settings, std::move(checkpoint), std::move(backend), watch));
  peers.limits = engine->LimitsInGroup(options.ranks);
  peers.limits.max_rows = std::min(peers.limits.max_rows, kSmallStepRows);
  Placement placement;
  for (const model::LayerSpec& layer : model.layers) {
    placement.push_back(layer.moe() != nullptr ? peers.Owners() : std::vector<int32_t>());
  }
  RETURN_IF_ERROR(engine->HoldExperts(placement, /*rank=*/0, [] { return false; }));
  RETURN_IF_ERROR(MakeUpCache(*engine));
  for (const int streams : options.streams) {
    peers.rows = streams;
    RETURN_IF_ERROR(Measure(options, peers, *engine));
  }
  return absl::OkStatus();
}

}  // namespace

void BenchRankIfAsked(int argc, char** argv) {
  TryLibraryIfAsked(argc, argv);
  if (argc < 2 || std::string_view(argv[1]) != "rank") return;
  PrepareForCuda({});
  spdlog::set_default_logger(spdlog::stderr_logger_mt("rank"));
  const absl::Status status = BenchRank({argv + 2, argv + argc});
  if (!status.ok()) fmt::print(stderr, "{}\n", Message(status));
  std::exit(status.ok() ? 0 : 1);
}

}  // namespace conclave::worker
