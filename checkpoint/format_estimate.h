// How a checkpoint's matrices are probably stored, going by its config alone.
#pragma once

#include <optional>

#include "base/matrix_format.h"
#include "checkpoint/labels/exclusions.h"
#include "checkpoint/labels/quantization_labels.h"
#include "model/model_tensors.h"

namespace conclave::checkpoint {

// Only a format's size is to be relied on. Of several widths in the labels, it takes the largest.
class FormatEstimate {
 public:
  // `labels` must outlive it. What is not quantized is stored as `floats`.
  FormatEstimate(const QuantizationLabels& labels, Encoding floats);

  // False if the labels name a quantization, and not its width.
  bool understands_labels() const { return labels_.method.empty() || codes_.has_value(); }

  MatrixFormat Of(const model::ModelTensors::Entry& matrix) const;

 private:
  const QuantizationLabels& labels_;
  const Encoding floats_;
  const std::optional<Encoding> codes_;
  const Exclusions exclusions_;
};

}  // namespace conclave::checkpoint
