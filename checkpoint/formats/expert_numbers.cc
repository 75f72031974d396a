// A table of 32- or 64-bit integers that name experts.

#include <cstring>
#include <vector>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/formats/format.h"

namespace conclave::checkpoint {
namespace {

template <typename Integer>
class ExpertNumbers final : public StoredMatrix {
 public:
  ExpertNumbers(std::string_view name, const Tensor& tensor, int experts)
      : name_(name), tensor_(tensor), experts_(experts) {}

  MatrixFormat format() const override {
    return {Encoding::kFloat32, 1, static_cast<int>(tensor_.bytes / sizeof(Integer))};
  }
  FormatName format_name() const override { return {}; }
  std::string_view module_name() const override { return name_; }
  std::vector<const Tensor*> tensors() const override { return {&tensor_}; }

  absl::Status Read(const TensorStore& store, HostMatrix& out) const override {
    out.format = format();
    out.values.resize(out.format.value_bytes());
    std::vector<Integer> numbers(out.format.columns);
    RETURN_IF_ERROR(store.Read(tensor_, {}, std::as_writable_bytes(std::span(numbers))));
    for (size_t index = 0; index < numbers.size(); ++index) {
      if (numbers[index] < 0 || numbers[index] >= experts_) {
        return DataLoss(
            "{}: expected experts from 0 to {}, found {}. If experts were pruned, this table must "
            "be renumbered too",
            Printable(name_), experts_ - 1, numbers[index]);
      }
      const auto value = static_cast<float>(numbers[index]);
      std::memcpy(&out.values[index * sizeof(value)], &value, sizeof(value));
    }
    return absl::OkStatus();
  }

 private:
  std::string_view name_;
  const Tensor& tensor_;
  int experts_;
};

}  // namespace

Recognized ExpertNumberRow(std::string_view name, const Tensor& tensor, int experts) {
  if (tensor.type == "I64") return std::make_unique<ExpertNumbers<int64_t>>(name, tensor, experts);
  if (tensor.type == "I32") return std::make_unique<ExpertNumbers<int32_t>>(name, tensor, experts);
  return MistypedTensor(name, tensor, "I64, I32");
}

}  // namespace conclave::checkpoint
