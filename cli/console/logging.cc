#include "cli/console/logging.h"

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <memory>

#include <fmt/chrono.h>
#include <grpc/support/log.h>
#include <nlohmann/json.hpp>
#include <spdlog/sinks/stdout_color_sinks.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "base/json.h"
#include "base/log_context.h"
#include "base/printable.h"
#include "base/status.h"
#include "cli/console/stray_output.h"

namespace conclave::cli {
namespace {

bool logs_json = false;

// It runs on the thread that logs, and so sees that thread's context.
class JsonFormatter final : public spdlog::formatter {
 public:
  void format(const spdlog::details::log_msg& message, spdlog::memory_buf_t& out) override {
    const auto milliseconds = message.time.time_since_epoch() / std::chrono::milliseconds(1);
    const spdlog::string_view_t level = spdlog::level::to_string_view(message.level);
    OrderedJson line = {
        {"time", fmt::format("{:%FT%T}.{:03}Z", fmt::gmtime(std::time_t{milliseconds / 1000}),
                             milliseconds % 1000)},
        {"level", std::string(level.data(), level.size())},
        {"pid", getpid()}};
    const LogContext context = CurrentLogContext();
    if (context.rank) line["rank"] = *context.rank;
    if (!context.request_id.empty()) line["request_id"] = context.request_id;
    if (!context.trace_id.empty()) line["trace_id"] = context.trace_id;
    line["message"] = std::string(message.payload.data(), message.payload.size());
    out.append(line.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace) +
               '\n');
  }

  std::unique_ptr<formatter> clone() const override { return std::make_unique<JsonFormatter>(); }
};

void LogForGrpc(gpr_log_func_args* entry) {
  spdlog::log(entry->severity == GPR_LOG_SEVERITY_ERROR ? spdlog::level::warn : spdlog::level::info,
              "gRPC: {}", Printable(entry->message));
}

// A worker's standard error is that of the process that started it.
bool IsLineOfALog(std::string_view line) {
  return line.starts_with(R"({"time":")") && OrderedJson::accept(line);
}

void LogAsJson() {
  // Far from the first few, which a worker inherits for other uses.
  constexpr int kLowestDescriptor = 10;
  FILE* const copy = fdopen(fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, kLowestDescriptor), "w");
  FILE* const out = copy != nullptr ? copy : stderr;
  std::setvbuf(out, nullptr, _IONBF, 0);  // a line is then one write
  using Sink = spdlog::sinks::stdout_sink_base<spdlog::details::console_mutex>;
  const auto logger = std::make_shared<spdlog::logger>("conclave", std::make_shared<Sink>(out));
  logger->set_formatter(std::make_unique<JsonFormatter>());
  spdlog::set_default_logger(logger);
  if (copy == nullptr) return;
  DivertOutput(STDERR_FILENO, [logger, out](std::string_view line) {
    if (!IsLineOfALog(line)) return logger->warn("{}", line);
    std::fputs((std::string(line) + '\n').c_str(), out);
  });
}

}  // namespace

void SetLogFormat(std::string_view format) {
  logs_json = format == "json";
  if (logs_json) {
    LogAsJson();
  } else {
    spdlog::set_default_logger(std::make_shared<spdlog::logger>(
        "conclave", std::make_shared<spdlog::sinks::stderr_color_sink_mt>()));
    spdlog::set_pattern("%Y-%m-%d %H:%M:%S.%e %^%-7l%$ [%P] %v");
  }
  gpr_set_log_function(LogForGrpc);
}

void LogStandardOutput() {
  if (!logs_json) return;
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  DivertOutput(STDOUT_FILENO, [logger = spdlog::default_logger()](std::string_view line) {
    logger->info("{}", line);
  });
}

bool LogsJson() { return logs_json; }

void LogInformation(std::string_view message) { spdlog::info("{}", message); }

void LogNotice(std::string_view notice) { spdlog::warn("{}", notice); }

void ReportFailure(const absl::Status& error) {
  FlushDivertedOutput();  // so that this is the last line
  if (logs_json) return spdlog::error("{}", Message(error));
  fmt::print(stderr, "error: {}\n", Message(error));
}

}  // namespace conclave::cli
