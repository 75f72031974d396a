#include "checkpoint/formats/row_choice.h"

#include <numeric>
#include <utility>
#include <vector>

#include "base/status.h"

namespace conclave::checkpoint {
namespace {

template <typename Value>
void AppendRows(const std::vector<Value>& from, size_t row_length, size_t first, size_t count,
                std::vector<Value>& to) {
  const auto rows = std::span(from).subspan(first * row_length, count * row_length);
  to.insert(to.end(), rows.begin(), rows.end());
}

void AppendRun(const HostMatrix& matrix, int first, int length, HostMatrix& out) {
  const MatrixFormat& whole = matrix.format;
  AppendRows(matrix.values, whole.row_bytes(), first, length, out.values);
  if (!whole.is_quantized()) return;
  const size_t groups = whole.column_groups();
  for (int row = first; row < first + length; row += out.format.group.rows) {
    const size_t block = row / whole.group.rows;
    AppendRows(matrix.scales, groups * BytesPerScale(whole.group.scale_type), block, 1, out.scales);
    if (whole.group.has_zero_points) {
      AppendRows(matrix.zero_points, groups, block, 1, out.zero_points);
    }
  }
}

class AlternatingMatrix final : public StoredMatrix {
 public:
  AlternatingMatrix(std::unique_ptr<StoredMatrix> whole, int first)
      : whole_(std::move(whole)), rows_{whole_->format().rows / 2, first, 1, 2} {}

  MatrixFormat format() const override { return FormatOfRows(whole_->format(), {&rows_, 1}); }
  FormatName format_name() const override { return whole_->format_name(); }
  std::string_view module_name() const override { return whole_->module_name(); }
  std::vector<const Tensor*> tensors() const override { return whole_->tensors(); }

  absl::Status Read(const TensorStore& store, HostMatrix& out) const override {
    HostMatrix whole;
    RETURN_IF_ERROR(whole_->Read(store, whole));
    ChooseRows(whole, {&rows_, 1}, out);
    return absl::OkStatus();
  }

 private:
  std::unique_ptr<StoredMatrix> whole_;
  model::RowRuns rows_;
};

}  // namespace

MatrixFormat FormatOfRows(const MatrixFormat& whole, std::span<const model::RowRuns> runs) {
  MatrixFormat format = whole;
  format.rows = 0;
  for (const model::RowRuns& each : runs) {
    for (int run = 0; run < each.count; ++run, format.rows += each.length) {
      if (!whole.is_quantized()) continue;
      // A run must start a block, both where it was and where it goes.
      format.group.rows =
          std::gcd(format.group.rows, std::gcd(each.first + run * each.stride, format.rows));
    }
  }
  return format;
}

void ChooseRows(const HostMatrix& whole, std::span<const model::RowRuns> runs, HostMatrix& out) {
  out = {.format = FormatOfRows(whole.format, runs), .table = whole.table};
  out.values.reserve(out.format.value_bytes());
  if (whole.format.group.is_permuted) out.input_order = whole.input_order;
  for (const model::RowRuns& each : runs) {
    for (int run = 0; run < each.count; ++run) {
      AppendRun(whole, each.first + run * each.stride, each.length, out);
    }
  }
}

std::unique_ptr<StoredMatrix> AlternateRows(std::unique_ptr<StoredMatrix> whole, int first) {
  return std::make_unique<AlternatingMatrix>(std::move(whole), first);
}

}  // namespace conclave::checkpoint
