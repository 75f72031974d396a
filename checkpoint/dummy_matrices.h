// Made-up matrices, in the formats that a config names.
#pragma once

#include <cstddef>
#include <map>
#include <tuple>
#include <vector>

#include "base/matrix_format.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/labels/quantization_labels.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {

// FP8, MXFP4 experts or integers if the labels ask for them, and otherwise bfloat16.
MatrixFormat DummyFormat(const QuantizationLabels& labels,
                         const model::ModelTensors::Entry& matrix);

// A made-up n-gram table has only so many rows, which its reader repeats.
inline constexpr int kDummyTableRows = 4096;
// All zeros.
MappedTable DummyTable(const MatrixFormat& format);

// Each row is a run of a table of random values, so tens of gigabytes take only as long as copying.
// Projections keep their input's size, and the embedding is large enough that tokens stay distinct
// and choose different experts.
class DummyMatrices {
 public:
  // Must be called for each role and format that Fill will be, in the same order on every rank.
  void Prepare(std::string_view role, const MatrixFormat& format);
  // Fills a matrix whose format is set, with the weight's rows from `first_row` on. Safe to call
  // from several threads.
  void Fill(const model::WeightId& id, int first_row, HostMatrix& out) const;

 private:
  // By encoding, length of a row, and largest value.
  std::map<std::tuple<Encoding, int, float>, std::vector<std::byte>> tables_;
};

}  // namespace conclave::checkpoint
