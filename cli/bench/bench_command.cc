// `bench`: gets to know the server, warms it up, measures it and reports.

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <thread>
#include <utility>
#include <vector>

#include <fmt/chrono.h>

#include "base/printable.h"
#include "base/status.h"
#include "cli/bench/conversations.h"
#include "cli/bench/openai_protocol.h"
#include "cli/bench/report.h"
#include "cli/bench/workload.h"
#include "cli/commands/commands.h"
#include "cli/console/logging.h"

namespace conclave::cli {
namespace {

constexpr int kTokenizeConcurrency = 8;
constexpr auto kReadyCheckInterval = std::chrono::milliseconds(250);

volatile std::sig_atomic_t interrupted = 0;

// The first Ctrl-C ends the run with a report, and the second the process.
void CatchInterrupt() {
  struct sigaction action = {};
  action.sa_handler = [](int /*signal*/) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND;
  sigaction(SIGINT, &action, nullptr);
}

void WaitUntilAtMost(int in_flight, HttpPool& pool) {
  while (pool.in_flight() > in_flight) pool.Advance(BenchClock::time_point::max());
}

absl::StatusOr<std::string> Fetch(HttpPool& pool, const std::string& path,
                                  std::optional<std::string> body = std::nullopt) {
  absl::StatusOr<std::string> reply;
  pool.Start({.path = path, .body = std::move(body), .on_end = [&](auto end) { reply = end; }});
  WaitUntilAtMost(0, pool);
  RETURN_IF_ERROR(WithContext(reply.status(), Printable(pool.base_url() + path)));
  return reply;
}

absl::StatusOr<std::string> FindModel(const BenchFlags& flags, HttpPool& pool) {
  if (!flags.served_model_name.empty()) return flags.served_model_name;
  if (!flags.model.empty()) return flags.model;
  ASSIGN_OR_RETURN(const std::string list, Fetch(pool, "/v1/models"));
  if (std::optional<std::string> model = FirstModelIn(list)) return *std::move(model);
  return NotFound("the server lists no model; name one with --model");
}

// One small request, so that a wrong address, key or name is one error and not a thousand.
absl::StatusOr<std::string> TryServer(const BenchFlags& flags, HttpPool& pool) {
  ASSIGN_OR_RETURN(std::string model, FindModel(flags, pool));
  const std::string body = GenerationBody(flags, model, std::string(kPromptOpening), 1);
  RETURN_IF_ERROR(Fetch(pool, GenerationPath(flags), body).status());
  return model;
}

// Returns the name of the model.
absl::StatusOr<std::string> WaitForServer(const BenchFlags& flags, HttpPool& pool) {
  const auto deadline = BenchClock::now() + std::chrono::seconds(flags.ready_check_timeout_seconds);
  for (bool first = true;; first = false) {
    absl::StatusOr<std::string> model = TryServer(flags, pool);
    if (model.ok() || BenchClock::now() >= deadline) return model;
    if (first) LogNotice(fmt::format("waiting for the server: {}", Message(model.status())));
    std::this_thread::sleep_for(kReadyCheckInterval);
  }
}

// Empty if the server cannot count tokens.
std::optional<WordCosts> AskWordCosts(const std::string& model, HttpPool& pool) {
  const std::string opening(kPromptOpening);
  const std::optional<int> opening_cost =
      TokenCountIn(Fetch(pool, "/tokenize", TokenizeBody(model, opening)).value_or(""));
  if (!opening_cost) return std::nullopt;
  const std::vector<std::string> words = PromptWords();
  WordCosts costs = {.opening = *opening_cost, .words = std::vector<int>(words.size())};
  for (size_t i = 0; i < words.size(); ++i) {
    pool.Start({.path = "/tokenize",
                .body = TokenizeBody(model, opening + ' ' + words[i]),
                .on_end = [&costs, i](const absl::StatusOr<std::string>& reply) {
                  costs.words[i] = TokenCountIn(reply.value_or("")).value_or(0) - costs.opening;
                }});
    WaitUntilAtMost(kTokenizeConcurrency - 1, pool);
  }
  WaitUntilAtMost(0, pool);
  return std::ranges::min(costs.words) > 0 ? std::optional(costs) : std::nullopt;
}

absl::StatusOr<BenchReport> Measure(BenchFlags flags, const std::string& date) {
  std::vector<Conversation> conversations;
  if (!flags.conversations.empty()) {
    ASSIGN_OR_RETURN(conversations, ReadConversations(flags.conversations));
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<HttpPool> pool, HttpPool::Create(flags));
  ASSIGN_OR_RETURN(const std::string model, WaitForServer(flags, *pool));
  const std::optional<WordCosts> costs = AskWordCosts(model, *pool);
  const Workload workload(flags,
                          costs.value_or(WordCosts{.words = std::vector(PromptWords().size(), 1)}));

  CatchInterrupt();
  // Warm-ups have prompts of their own, or the server would have cached the measured ones.
  RandomTraffic warmups(flags, model, workload, flags.prompts);
  for (const Measurement& request :
       RunLoad(flags, {.count = flags.warmups}, warmups, *pool, interrupted).requests) {
    if (!request.error.empty()) return FailedPrecondition("a warm-up failed: {}", request.error);
  }
  std::unique_ptr<Traffic> traffic = std::make_unique<RandomTraffic>(flags, model, workload, 0);
  if (!conversations.empty()) {
    auto replay = std::make_unique<ConversationTraffic>(flags, model, std::move(conversations));
    flags.prompts = static_cast<int>(std::min<int64_t>(flags.prompts, replay->turn_count()));
    traffic = std::move(replay);
  }
  const LoadPlan plan = {
      .count = flags.prompts, .paced = true, .shows_progress = !flags.hide_progress};
  BenchReport report = {.flags = flags,
                        .date = date,
                        .model = model,
                        .load = RunLoad(flags, plan, *traffic, *pool, interrupted)};
  report.summary = Summarize(flags, report.load);
  if (!costs && flags.conversations.empty()) {
    report.summary.warnings.emplace_back(
        "the server has no /tokenize, so prompts were made as if each word were one token");
  }
  return report;
}

absl::Status CannotWrite(const std::filesystem::path& path) {
  return FailedPrecondition("cannot write {}: {}", Printable(path.string()), std::strerror(errno));
}

// Finds out before a long run whether its result can be saved, and leaves an earlier one as it is.
absl::Status PrepareToWrite(const std::filesystem::path& path) {
  std::error_code ignored;
  std::filesystem::create_directories(path.parent_path(), ignored);
  const bool existed = std::filesystem::exists(std::filesystem::symlink_status(path, ignored));
  if (!std::ofstream(path, std::ios::app)) return CannotWrite(path);
  if (!existed) std::filesystem::remove(path, ignored);
  return absl::OkStatus();
}

}  // namespace

absl::Status RunBench(const BenchFlags& flags) {
  const std::string date = fmt::format("{:%Y%m%d-%H%M%S}", fmt::gmtime(std::time(nullptr)));
  const bool saves = flags.save_result || !flags.result_filename.empty();
  const std::filesystem::path path =
      std::filesystem::path(flags.result_dir) /
      (flags.result_filename.empty() ? "bench-" + date + ".json" : flags.result_filename);
  if (saves) RETURN_IF_ERROR(PrepareToWrite(path));

  ASSIGN_OR_RETURN(const BenchReport report, Measure(flags, date));
  fmt::print("{}", flags.json ? report.AsJson() : report.AsTable());
  std::fflush(stdout);  // so that in a log the error comes last
  if (saves) {
    if (!(std::ofstream(path) << report.AsJson() << std::flush)) return CannotWrite(path);
    fmt::print(stderr, "saved {}\n", Printable(path.string()));
  }

  const Summary& summary = report.summary;
  if (interrupted != 0) return Cancelled("interrupted after {} requests", summary.completed);
  if (summary.failed == 0) return absl::OkStatus();
  return Unavailable("{} of {} requests failed; the commonest reason: {}", summary.failed,
                     report.flags.prompts, summary.failures.front().first);
}

}  // namespace conclave::cli
