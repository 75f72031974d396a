// A benchmark's figures for people, and for programs under the keys of `vllm bench serve`.
#pragma once

#include <string>

#include "cli/bench/load.h"
#include "cli/bench/summary.h"

namespace conclave::cli {

struct BenchReport {
  BenchFlags flags;
  std::string date;
  std::string model;
  LoadResult load;
  Summary summary;

  std::string AsTable() const;
  std::string AsJson() const;
};

}  // namespace conclave::cli
