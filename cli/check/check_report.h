// What `conclave check` found, and its two forms. docs/check.md describes both.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "base/findings.h"
#include "checkpoint/checkpoint.h"

namespace conclave::cli {

// How many requests of one length, prompt and output together, a rank can run at once.
struct RequestsAtOnce {
  int64_t tokens = 0;
  int64_t requests = 0;
};

// How a rank would fare on one kind of device.
struct DeviceFit {
  std::string device;  // a GPU's name, or "cpu" for this machine
  uint64_t budget_bytes = 0;
  uint64_t working_bytes = 0;
  int64_t cache_tokens = 0;  // these five are 0 or empty unless it fits
  int64_t max_model_len = 0;
  int step_tokens = 0;
  int spare_ranks = 0;
  std::vector<RequestsAtOnce> requests;
  std::optional<std::string> obstacle;  // why it does not fit, and what would
  std::optional<int> fitting_group;     // the smallest larger group that would
  std::vector<std::string> advice;      // the cheapest words to add, if it fits barely or not
};

// What the fullest rank holds, on any device.
struct RankShare {
  int ranks = 0;
  int group_size = 0;
  uint64_t replicated_bytes = 0;
  uint64_t expert_bytes = 0;
  uint64_t host_table_bytes = 0;  // which the ranks of a machine share
  std::string cache_type;
  uint64_t cache_bytes_per_token = 0;
};

struct CheckReport {
  std::string model;
  std::string commit;                                  // empty for a folder
  std::optional<model::ModelDescription> description;  // absent if the checkpoint cannot be opened
  bool from_config_alone = false;
  std::vector<checkpoint::FormatUse> formats;
  std::optional<RankShare> share;  // absent if, besides, the flags do not suit the model
  std::vector<DeviceFit> devices;
  Diagnosis diagnosis;
};

// Leaves the faults out, since the command's error shows them.
std::string ReportAsText(const CheckReport& report);
std::string ReportAsJson(const CheckReport& report);

}  // namespace conclave::cli
