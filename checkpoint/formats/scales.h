// Works out from a scale tensor's shape which weights each scale belongs to.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/formats/format.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/table.h"

namespace conclave::checkpoint {

inline constexpr std::string_view kScaleTypes = "F32, BF16, F16, F8_E4M3, F8_E8M0, U8";

struct Scales {
  Table table;
  uint64_t block_rows = 1;  // how many of the module's rows share a row of the table
  uint64_t first_row = 0;   // where the matrix starts among those rows
  // Finer than the table's blocks, when a section starts in the middle of one.
  Grouping group;

  // Fills `out` with a value for each of the matrix's groups.
  absl::Status Read(const TensorStore& store, const MatrixFormat& format,
                    std::span<std::byte> out) const;
  absl::Status Read(const TensorStore& store, HostMatrix& out) const {
    return Read(store, out.format, out.scales);
  }
};

// The scale that goes with a `weight`, under any of its names, or null.
const Module::Part* FindScale(const Module& module);

// One scale for the module, for each section, for each row, for each group in a row or for each
// block, as the part's shape shows.
absl::StatusOr<Scales> TakeScales(QuantizedParts& parts, std::string_view suffix,
                                  const FormatHints& hints);
// A scale for each group of `group_size` in a row, in a table that has been checked already.
Scales ScalesByGroup(const Table& table, const Slice& slice, int group_size);

// The size that cuts `columns` into `groups`, of which the last may be short: the hinted one, or
// else a power of two, or else an exact divisor.
std::optional<int> FindGroupSize(int columns, uint64_t groups, int hinted = 0);
// The size that cuts `columns` into `groups` of equal size.
std::optional<int> FindEvenGroupSize(int columns, uint64_t groups);
// The fault for a part whose shape no group size explains.
absl::Status UnexplainedScales(const Module::Part& scales, const Slice& slice);

}  // namespace conclave::checkpoint
