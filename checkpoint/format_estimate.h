// How a checkpoint's matrices are probably stored, going by its config alone.
#pragma once

#include <optional>
#include <string>

#include "base/matrix_format.h"
#include "checkpoint/labels/exclusions.h"
#include "checkpoint/labels/quantization_labels.h"
#include "model/families.h"
#include "model/model_description.h"

namespace conclave::checkpoint {

// Only a format's size is to be relied on. Of several widths in the labels, it takes the largest.
class FormatEstimate {
 public:
  // The first three must outlive it. What is not quantized is stored as `floats`.
  FormatEstimate(const model::Family& family, const model::ModelDescription& model,
                 const QuantizationLabels& labels, Encoding floats);

  // False if the labels name a quantization, and not its width.
  bool understands_labels() const { return labels_.method.empty() || codes_.has_value(); }

  MatrixFormat Of(model::WeightId id, int rows, int columns) const;

 private:
  std::string ModuleName(model::WeightId id) const;

  const model::Family& family_;
  const model::ModelDescription& model_;
  const QuantizationLabels& labels_;
  const Encoding floats_;
  const std::optional<Encoding> codes_;
  const Exclusions exclusions_;
};

}  // namespace conclave::checkpoint
