// Sends a benchmark's requests on schedule, and measures each.
#pragma once

#include <csignal>
#include <deque>

#include "cli/bench/http_pool.h"
#include "cli/bench/measurement.h"
#include "cli/bench/traffic.h"

namespace conclave::cli {

struct LoadPlan {
  int count = 0;
  bool paced = false;  // whether --request-rate applies
  bool shows_progress = false;
};

struct LoadResult {
  std::deque<Measurement> requests;  // in the order in which they were sent
  double seconds = 0;
  double cpu_seconds = 0;
  int peak_concurrency = 0;
};

// Once `interrupted` is set it sends no more, and fails the requests in flight. The pool must then
// not be advanced again.
LoadResult RunLoad(const BenchFlags& flags, const LoadPlan& plan, Traffic& traffic, HttpPool& pool,
                   const volatile std::sig_atomic_t& interrupted);

}  // namespace conclave::cli
