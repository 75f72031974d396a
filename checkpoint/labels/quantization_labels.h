// What a checkpoint's settings say about its quantization. The tensors decide, so these are only
// hints, and a label of the wrong type counts as absent.
#pragma once

#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/findings.h"

namespace conclave::checkpoint {

struct QuantizationLabels {
  std::string file;       // where they were found; empty if there are none
  std::string method;     // in lower case, such as "gptq"; for AutoAWQ, with its layout: "awq gemm"
  std::string algorithm;  // ModelOpt's, in lower case, such as "nvfp4"
  // These have several values when modules differ, and none when the labels do not say.
  std::set<int> bits;
  std::set<int> group_sizes;
  std::vector<int> block;  // rows and columns
  std::optional<bool> symmetric;
  std::string expert_type;  // DeepSeek V4's `expert_dtype`, such as "fp4", or empty

  std::optional<int> gptq_version;
  bool written_by_gptqmodel = false;
  bool saved_uncompressed = false;
  bool quantizes_activations = false;
  bool reorders_inputs = false;  // whether every module is said to need an index of its groups

  // Modules that are said to be floats: names, names with `*`, or "re:" and a regular expression.
  std::vector<std::string> exclusions;
  bool covers_all_others = true;  // whether every other linear layer is said to be quantized
};

// Looks in config.json, and then in the files that quantizers leave beside it. A setting that would
// change the result, leaves no trace in the tensors and is not implemented is reported as a fault.
QuantizationLabels ReadQuantizationLabels(const std::filesystem::path& folder,
                                          std::string_view config_overrides, Findings& findings);

}  // namespace conclave::checkpoint
