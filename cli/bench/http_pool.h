// Many HTTP requests at once on one thread, at a cost that does not grow with the idle ones.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "cli/flags/bench_flags.h"

namespace conclave::cli {

using BenchClock = std::chrono::steady_clock;

struct HttpCall {
  std::string path;
  std::optional<std::string> body;  // JSON to post; without it, the call is a GET
  // Is given the bytes of a 2xx reply as they come. If it is null, they are kept for `on_end`.
  std::function<void(std::string_view)> on_bytes;
  // The error says what the server answered, or why it did not.
  std::function<void(absl::StatusOr<std::string> body)> on_end;
};

class HttpPool {
 public:
  // Of the flags it reads only those that say how to reach the server.
  static absl::StatusOr<std::unique_ptr<HttpPool>> Create(const BenchFlags& flags);
  virtual ~HttpPool() = default;  // drops the calls in flight, without their callbacks

  virtual const std::string& base_url() const = 0;
  virtual int in_flight() const = 0;

  virtual void Start(HttpCall call) = 0;
  // Waits for the network, but not past the deadline or a signal, and runs the callbacks that are
  // due. They may not call the pool.
  virtual void Advance(BenchClock::time_point deadline) = 0;
};

}  // namespace conclave::cli
