// Operations on a GPU with operands of real sizes, ready to be timed. Weights and caches are taken
// in turn from far more memory than the L2 cache holds, as in a real step.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include <absl/status/statusor.h>

#include "bench/gpu_workbench.h"
#include "bench/model_shapes.h"
#include "kernels/sampling_operands.h"

namespace conclave::kernels {

// A rank that holds the first of a model's experts, and is sent the rows of its whole group.
struct RankOfGroup {
  const char* name;
  Model model;  // only the experts' sizes
  int per_row;
  int ranks;
  Storage storage;
};

struct Sizes {
  Model model;
  int streams;
  int context;
  int long_context;
  int prefill_rows;
  size_t cold_bytes;
  // A decode kernel that reads more is reported as a share of the copy bandwidth.
  double large_bytes;
  int layers;  // of experts, which take turns
  int turns;   // at least so many calls make up a graph
  int iterations;
  Model float8_model;  // in whole blocks of 128
  int latent_streams;
  int latent_context;
  int latent_prefill_heads;
  int group_divisor;  // of the sizes in kRanksOfGroups
};

// One call of an operation, on operands that are ready.
struct Case {
  std::function<void(int turn)> queue;
  int turns = 1;          // so many take it through all its operands
  double read_bytes = 0;  // of weights or of the cache
  double multiply_adds = 0;
  double distinct_experts = 0;
};

// One input goes through a matrix for each of `outputs`.
Case Project(GpuWorkbench& bench, const Sizes& sizes, Storage storage, int rows, int inputs,
             const std::vector<int>& outputs);
// The experts' first multiply if `gated`, or else their second. Each rank has `rows`.
absl::StatusOr<Case> ProjectExperts(GpuWorkbench& bench, const RankOfGroup& rank, int layers,
                                    int rows, bool gated);
// With all the experts on one card.
absl::StatusOr<Case> ProjectExperts(GpuWorkbench& bench, const Sizes& sizes, Storage storage,
                                    int rows, bool gated);
Case Attend(GpuWorkbench& bench, const Sizes& sizes, Encoding encoding, int streams, int length,
            int rows);
// A decode step of DeepSeek-V3, but with any number of heads.
Case AttendToLatents(GpuWorkbench& bench, const Sizes& sizes, int heads, Encoding cache);
// A prompt of DeepSeek-V3's. The arithmetic that it reports is the expanded form's.
Case PrefillMla(GpuWorkbench& bench, const Sizes& sizes, int rows);
Case RouteGroupAndCombine(GpuWorkbench& bench, const Model& model, int rows);
Case RmsNorm(GpuWorkbench& bench, const Model& model, int rows);
Case Sample(GpuWorkbench& bench, const Model& model, int rows, SamplingRow row);
Case Score(GpuWorkbench& bench, const Model& model);

}  // namespace conclave::kernels
