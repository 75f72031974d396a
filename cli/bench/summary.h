// The figures of a benchmark. All but the failures are of the requests that succeeded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "cli/bench/load.h"

namespace conclave::cli {

// In milliseconds.
struct Distribution {
  std::string key;
  std::string title;
  double mean = 0;
  double deviation = 0;
  double median = 0;
  std::vector<double> percentiles;  // those of the flags, interpolated linearly between samples
};

struct Summary {
  int completed = 0;
  int failed = 0;
  std::optional<int> good;  // with --goodput
  int64_t input_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t reusable_tokens = 0;
  int64_t reused_tokens = 0;  // those of them that were cached
  int64_t output_tokens = 0;
  std::vector<Distribution> distributions;            // only those with samples
  std::vector<std::pair<std::string, int>> failures;  // the commonest reason first
  std::vector<std::string> warnings;                  // why a figure may mislead
};

Summary Summarize(const BenchFlags& flags, const LoadResult& load);

}  // namespace conclave::cli
