// The ways of storing zero points that several formats share.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/table.h"

namespace conclave::checkpoint {

// Packed along a matrix's outputs, several to a 32-bit word.
struct PackedZeroPoints {
  Table table;             // a row for each word's worth of outputs, and a column for each group
  uint64_t first_row = 0;  // where the matrix starts among the outputs

  // The words that hold the matrix's zero points, row by row.
  absl::StatusOr<std::vector<uint32_t>> Read(const TensorStore& store,
                                             const MatrixFormat& format) const;
  // The i-th output of a word is in its field field_of[i], or without `field_of` in field i.
  void Unpack(std::span<const uint32_t> words, HostMatrix& out,
              std::span<const int> field_of = {}) const;
};

// A `weight_zero_point` of signed integers in the shape of the scales.
struct SignedZeroPoints {
  Scales layout;

  static absl::StatusOr<SignedZeroPoints> Take(QuantizedParts& parts, std::string_view types,
                                               const Scales& scales);
  // For a matrix that has no zero points, checks that all are 0.
  absl::Status Read(const TensorStore& store, HostMatrix& out) const;
};

// Whether compressed-tensors' writer left INT32 zero points unpacked beside packed codes. Only a
// matrix of several rows shows it: with one, the shapes are the same either way.
bool HasUnpackedZeroPoints(const TensorsByName& tensors);

}  // namespace conclave::checkpoint
