// The cards that `check --gpu` knows.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::cli {

struct GpuModel {
  std::string name;
  uint64_t bytes = 0;
};

const std::vector<GpuModel>& KnownGpus();

// Takes a known card's name in any case, or a size in GiB such as "48" or "47.5GiB".
absl::StatusOr<GpuModel> FindGpu(std::string_view name_or_size);

}  // namespace conclave::cli
