#pragma once

#include <cstdint>
#include <map>

#include <absl/status/status.h>

#include "kernels/arena.h"

namespace conclave::worker {

// ExpertGroups::offsets for rows that are cut into parts and sorted part by part. Every row count
// has its own, so that a CUDA graph needs no upload.
class PartOffsets {
 public:
  // A dry run's calls say which numbers of parts there are. Tabulate must come before any other.
  int32_t* For(int parts, int rows) {
    int32_t* const table =
        tables_.try_emplace(parts, reinterpret_cast<int32_t*>(kernels::DryAddress())).first->second;
    return table + int64_t{rows} * (parts + 1);
  }

  absl::Status Tabulate(int max_rows, kernels::Arena& memory) {
    for (auto& [parts, table] : tables_) {
      const size_t offsets = parts + 1;
      ASSIGN_OR_RETURN(table, memory.Tabulate<int32_t>((max_rows + 1) * offsets, [&](size_t index) {
        return static_cast<int32_t>(index / offsets * (index % offsets));
      }));
    }
    return absl::OkStatus();
  }

 private:
  std::map<int, int32_t*> tables_;  // by the number of parts
};

}  // namespace conclave::worker
