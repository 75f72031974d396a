// What the benchmark says to a server, and how it reads the answers.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/json.h"
#include "cli/bench/measurement.h"
#include "cli/flags/bench_flags.h"

namespace conclave::cli {

std::string GenerationPath(const BenchFlags& flags);
std::string GenerationBody(const BenchFlags& flags, const std::string& model,
                           const std::string& prompt, int max_tokens);
// `chat` has the messages, and any other fields.
std::string ChatBody(const BenchFlags& flags, const std::string& model, OrderedJson chat,
                     int max_tokens);
std::string TokenizeBody(const std::string& model, const std::string& text);

std::optional<std::string> FirstModelIn(std::string_view list);
std::optional<int> TokenCountIn(std::string_view reply);
// One printable line.
std::string ErrorInBody(std::string_view body);

// Records a stream of server-sent events in a measurement.
class StreamReader {
 public:
  explicit StreamReader(Measurement& measurement) : measurement_(measurement) {}

  void Read(std::string_view bytes, double time);
  // `transfer` is how the HTTP exchange ended.
  void End(const absl::Status& transfer, double time);

 private:
  void ReadLine(std::string_view line, double time);
  void ReadEvent(std::string_view data, double time);
  void CountTokens(bool has_output, std::optional<int64_t> total, double time);
  void Fail(std::string reason);

  Measurement& measurement_;
  std::string line_;  // incomplete
  std::string data_;  // of an incomplete event
  int64_t counted_tokens_ = 0;
  bool saw_event_ = false;
  bool saw_finish_reason_ = false;
};

}  // namespace conclave::cli
