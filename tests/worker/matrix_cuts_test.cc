#include "worker/weights/matrix_cuts.h"

#include <gtest/gtest.h>

#include "kernels/cpu/cpu_device.h"
#include "kernels/self_check/random_matrix.h"
#include "tests/decoded_matrix.h"

namespace conclave::worker {
namespace {

TEST(MatrixCutsTest, PiecesAndTheirTransposesHaveTheValuesOfTheWhole) {
  constexpr model::RowRuns kRuns = {.count = 4, .first = 2, .length = 9, .stride = 11};
  const std::unique_ptr<kernels::Device> device = kernels::MakeCpuDevice(1);
  for (const MatrixFormat& format : {
           MatrixFormat{Encoding::kFloat16, 44, 37},
           MatrixFormat{Encoding::kFloat8, 44, 37, {.rows = 8, .columns = 16}},
           MatrixFormat{Encoding::kInt8, 44, 37, {.rows = 44, .columns = 40}},
           MatrixFormat{Encoding::kTable4, 44, 64, {1, 32, ScaleType::kExponent}},
           MatrixFormat{Encoding::kInt4, 44, 37, {1, 8, ScaleType::kFloat16, true, true}},
       }) {
    SCOPED_TRACE(EncodingName(format.encoding));
    const HostMatrix whole = kernels::self_check::RandomHostMatrix(format, 1);
    const std::vector<HostMatrix> pieces = CutRows(whole, kRuns);
    const std::vector<HostMatrix> transposes =
        CutAndTransposeRows(whole, kRuns, Encoding::kFloat32, *device).value();
    for (int run = 0; run < kRuns.count; ++run) {
      for (int row = 0; row < kRuns.length; ++row) {
        const auto expected =
            kernels::reference::DecodeRow(whole, kRuns.first + run * kRuns.stride + row);
        EXPECT_EQ(kernels::reference::DecodeRow(pieces.at(run), row), expected);
        std::vector<float> column(format.columns);
        for (int input = 0; input < format.columns; ++input) {
          column[input] = kernels::reference::StoredValue(transposes.at(run), input, row);
        }
        EXPECT_EQ(column, expected);
      }
    }
  }
}

}  // namespace
}  // namespace conclave::worker
