#include "model/common/declarations.h"

#include <algorithm>
#include <utility>

namespace conclave::model {

TensorSpec& TensorList::Matrix(std::string role, int rows, int columns, const Spellings& names) {
  TensorSpec& matrix = FloatMatrix(std::move(role), rows, columns, names);
  matrix.is_usually_quantized = true;
  return matrix;
}

TensorSpec& TensorList::FloatMatrix(std::string role, int rows, int columns,
                                    const Spellings& names) {
  return Add(std::move(role), TensorKind::kMatrix, rows, columns, names);
}

TensorSpec& TensorList::Norm(std::string role, int size, const Spellings& names) {
  return Add(std::move(role), TensorKind::kNorm, 0, size, names);
}

TensorSpec& TensorList::Vector(std::string role, int size, const Spellings& names) {
  return Add(std::move(role), TensorKind::kValues, 0, size, names);
}

TensorSpec& TensorList::Add(std::string role, TensorKind kind, int rows, int columns,
                            const Spellings& names) {
  std::vector<std::string> spelled(names.begin(), std::ranges::find(names, ""));
  tensors.push_back({std::move(role), kind, rows, columns, std::move(spelled), part});
  return tensors.back();
}

}  // namespace conclave::model
