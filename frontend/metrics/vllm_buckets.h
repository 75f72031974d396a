// The bounds of vLLM's histograms, so that a query can sum over servers of both kinds.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace conclave::frontend {

struct VllmBuckets {
  explicit VllmBuckets(int max_model_len);

  std::vector<double> first_token = {0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1,
                                     0.25,  0.5,   0.75, 1,    2.5,  5,    7.5,  10,
                                     20,    40,    80,   160,  640,  2560};
  std::vector<double> between_tokens = {0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5,
                                        0.75, 1,     2.5,  5,     7.5, 10,   20,  40,  80};
  std::vector<double> request_time = {0.3, 0.5, 0.8, 1,  1.5, 2,   2.5, 5,   10,   15,  20,
                                      30,  40,  50,  60, 120, 240, 480, 960, 1920, 7680};
  std::vector<double> step_tokens = {1,   8,    16,   32,   64,   128,  256,
                                     512, 1024, 2048, 4096, 8192, 16384};
  std::vector<double> choices = {1, 2, 5, 10, 20};
  std::vector<double> request_tokens;  // 1, 2, 5, 10 and so on, as far as the context goes
};

// Rewrites each `le` of a scrape as Python's client spells it: "1.0", not "1". Before version 3,
// Prometheus takes those for different labels.
std::string WithVllmSpelling(std::string_view scrape);

}  // namespace conclave::frontend
