// What a log line is about, for formats that give that fields of its own.
#pragma once

#include <optional>
#include <string_view>

namespace conclave {

struct LogContext {
  std::optional<int> rank;
  std::string_view request_id;
  std::string_view trace_id;
};

// Gives the context to the lines that this thread logs while the scope lives.
class LogScope {
 public:
  explicit LogScope(LogContext context);
  LogScope(const LogScope&) = delete;
  LogScope& operator=(const LogScope&) = delete;
  ~LogScope();

 private:
  LogContext outer_;
};

// For a worker, all of whose lines are about one rank.
void SetRankOfProcess(int rank);

LogContext CurrentLogContext();

}  // namespace conclave
