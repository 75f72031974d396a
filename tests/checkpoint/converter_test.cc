// Properties of the format converters, over random sizes. CTest fixes the seed.

#include <array>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "checkpoint/manifest/ledger.h"
#include "tests/checkpoint/integer_layouts.h"
#include "tests/decoded_matrix.h"

namespace conclave::checkpoint {
namespace {

// Both ends are included.
int Pick(int low, int high) { return *rc::gen::resize(100, rc::gen::inRange(low, high + 1)); }

template <typename Range>
auto PickFrom(const Range& range) {
  return *std::next(range.begin(), Pick(0, static_cast<int>(range.size()) - 1));
}

// A module called "m" in some layout, size and fusion.
struct RandomModule {
  RandomModule() {
    const IntegerLayout layout = PickFrom(IntegerLayouts());
    const int group_size = 32 << Pick(0, 2);
    slice = {.rows = layout.row_multiple * (layout.row_multiple > 8 ? 1 : Pick(2, 9)),
             .columns = group_size * Pick(1, 3) - (layout.has_whole_groups ? 0 : Pick(0, 20)),
             .experts = Pick(0, 3),
             .sections = Pick(1, 2)};
    slice.expert = Pick(0, std::max(slice.experts - 1, 0));
    slice.section = Pick(0, slice.sections - 1);
    RC_LOG() << layout.name << " in groups of " << group_size << ", shape "
             << ShapeText(slice.ModuleShape()) << '\n';

    std::mt19937 random(Pick(0, 1000));
    for (int expert = 0; expert < std::max(slice.experts, 1); ++expert) {
      grids.emplace_back(layout, slice.all_rows(), slice.columns, group_size, random);
      for (auto [suffix, part] : layout.pack(grids.back())) {
        if (slice.experts > 0) part.shape.insert(part.shape.begin(), slice.experts);
        part.bytes.insert(0, tensors["m." + suffix].bytes);
        tensors["m." + suffix] = part;
      }
    }
  }

  // Also counts the bytes that it read.
  absl::StatusOr<HostMatrix> Read() {
    const TemporaryFolder folder;
    folder.Write("model.safetensors", SafetensorsFile(tensors));
    Findings findings;
    const TensorStore store(folder.path(), findings);
    const FormatHints hints;
    Ledger ledger(store.tensors(), hints, findings);
    ASSIGN_OR_RETURN(const auto stored, RecognizeMatrix(ledger.FindModule("m"), slice, hints));
    HostMatrix matrix;
    RETURN_IF_ERROR(stored->Read(store, matrix));
    bytes_read = store.bytes_read();
    return matrix;
  }

  Slice slice;
  std::vector<Grid> grids;
  DraftTensors tensors;
  uint64_t bytes_read = 0;
};

RC_GTEST_PROP(ConverterTest, KeepsEveryValueAndReadsOnlyOneExpert, ()) {
  RandomModule module;
  const absl::StatusOr<HostMatrix> matrix = module.Read();
  RC_ASSERT(matrix.status().ToString() == "OK");

  const Slice& slice = module.slice;
  for (int row = 0; row < slice.rows; ++row) {
    std::vector<float> expected(slice.columns);
    for (int column = 0; column < slice.columns; ++column) {
      expected[column] = module.grids[slice.expert].Value(slice.first_row() + row, column);
    }
    RC_ASSERT(kernels::reference::DecodeRow(*matrix, row) == expected);
  }

  uint64_t share = 0;
  for (const auto& [name, tensor] : module.tensors)
    share += tensor.bytes.size() / module.grids.size();
  // AutoAWQ's GEMV has one row of scales read twice, to count them.
  constexpr uint64_t kRowOfScales = 64;
  RC_ASSERT(module.bytes_read <= share + kRowOfScales);
}

// Whatever is accepted must be safe to give to a kernel; DecodeRow checks its indices.
RC_GTEST_PROP(ConverterTest, DamageIsRefusedOrGivesAWellFormedMatrix, ()) {
  for (int trial = 0; trial < 5; ++trial) {
    RandomModule module;
    const auto [name, original] = PickFrom(module.tensors);
    std::vector<uint64_t> shape = original.shape;
    uint64_t& size = shape[Pick(0, static_cast<int>(shape.size()) - 1)];
    size = PickFrom(std::array<uint64_t, 7>{0, 1, size / 2, size - 1, size, size + 1, size * 2});
    if (Pick(0, 5) == 0) shape.pop_back();
    const std::string type = PickFrom(
        std::array<std::string, 6>{original.type, original.type, original.type, "F32", "U8", "I8"});
    module.tensors[name] = RandomTensor(name, shape, type);
    if (Pick(0, 9) == 0) module.tensors.erase(name);

    const absl::StatusOr<HostMatrix> matrix = module.Read();
    if (!matrix.ok()) {
      RC_ASSERT(Message(matrix.status()).starts_with('m'));
      continue;
    }
    for (int row = 0; row < module.slice.rows; ++row) {
      for (const float value : kernels::reference::DecodeRow(*matrix, row))
        RC_ASSERT(!std::isnan(value));
    }
  }
}

}  // namespace
}  // namespace conclave::checkpoint
