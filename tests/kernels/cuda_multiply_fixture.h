// What the tests of the own multiplies and of the libraries' share.
#pragma once

#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "kernels/cuda/cuda_device.h"
#include "tests/kernels/device_fixture.h"

namespace conclave::kernels {

// The largest relative error of rounding to the 8 bits of bfloat16.
inline constexpr double kBfloat16Rounding = 0x1p-8;

inline std::vector<float> Narrowed(std::vector<float> values) {
  for (float& value : values) value = reference::RoundTo(Encoding::kBfloat16, value);
  return values;
}

class CudaMultiplyFixture : public DeviceTest {
 protected:
  CudaDevice& gpu() { return static_cast<CudaDevice&>(device()); }

  // `multiply(in, out)` must give the same for every mix of types, but for one rounding.
  void ExpectOneRounding(int rows, int inputs, int outputs, auto multiply) {
    const std::vector<float> in = Narrowed(RandomFloats(rows * inputs, 0.2F));
    const std::vector<float> before = Narrowed(RandomFloats(rows * outputs));
    const auto run = [&](Encoding in_type, Encoding out_type) {
      const Rows out = UploadRows(before, outputs, out_type);
      multiply(UploadRows(in, inputs, in_type), out);
      return Download(out);
    };
    const std::vector<float> wide = run(Encoding::kFloat32, Encoding::kFloat32);
    EXPECT_NE(wide, before);
    EXPECT_TRUE(HasSameBits(run(Encoding::kBfloat16, Encoding::kFloat32), wide));
    EXPECT_TRUE(HasSameBits(run(Encoding::kBfloat16, Encoding::kBfloat16), Narrowed(wide)));
  }

  // On a dense layer with each of its options, then on one expert that stands for many.
  void ExpectOneRoundingOfEachMultiply(int rows, const HostMatrix& up, const HostMatrix& gate) {
    const int inputs = up.format.columns;
    const int outputs = up.format.rows;
    const GatedMatrix weight{Pack(gate), Pack(up)};
    const float* const biases[] = {nullptr, Upload(RandomFloats(outputs))};
    for (const float* bias : biases) {
      ExpectOneRounding(rows, inputs, outputs, [&](Rows in, Rows out) {
        device().Project(in, std::array{Projection{weight.up, bias, out, 0.3F, true}});
      });
    }
    ExpectOneRounding(rows, inputs, outputs,
                      [&](Rows in, Rows out) { device().ProjectGated(in, weight, out); });
    std::vector<int32_t> source_rows(rows);
    std::iota(source_rows.rbegin(), source_rows.rend(), 0);
    const ExpertGroups groups{1,
                              Upload<int32_t>({0, rows}),
                              Upload(source_rows),
                              nullptr,
                              {ExpertFormatOf(up.format), 1}};
    ExpectOneRounding(rows, inputs, outputs, [&](Rows in, Rows out) {
      device().ProjectGatedGroups(in, Upload(std::vector{weight}), groups, out);
    });
    ExpectOneRounding(rows, inputs, outputs, [&](Rows in, Rows out) {
      device().ProjectGroups(in, Upload(std::vector{weight.up}), groups, out);
    });
  }

  // MXFP4 or NVFP4, as a checkpoint has them.
  HostMatrix Float4Matrix(int outputs, int inputs, ScaleType scale_type) {
    constexpr float kMagnitudes[] = {0, 0.5F, 1, 1.5F, 2, 3, 4, 6};
    const bool is_nv = scale_type == ScaleType::kFloat8;
    HostMatrix matrix =
        RandomMatrix({Encoding::kTable4, outputs, inputs, {1, is_nv ? 16 : 32, scale_type}});
    for (int code = 0; code < 16; ++code) {
      matrix.table[code] = (code < 8 ? 1.0F : -1.0F) * kMagnitudes[code % 8] / (is_nv ? 37.0F : 1);
    }
    // Subnormal scales are among these.
    if (is_nv) std::ranges::generate(matrix.scales, [&] { return std::byte(random()() % 127); });
    return matrix;
  }
};

}  // namespace conclave::kernels
