// The Marlin file layout, as AutoAWQ (`qweight`, `scales`) and AutoGPTQ (`B`, `s`) write it:
// symmetric 4-bit codes in tiles of 16 x 16, and scales in an order of their own.

#include <array>
#include <cstring>
#include <utility>

#include "base/status.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/repack.h"
#include "checkpoint/formats/scales.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kAwqName = {"AutoAWQ Marlin", "awq, awq marlin, awq_marlin, marlin"};
constexpr FormatName kGptqName = {"GPTQ Marlin", "gptq, gptq_marlin, marlin"};
constexpr size_t kTileSide = 16;
constexpr size_t kRunWords = 128;  // four tiles, which take turns word by word

// Sixteen words hold outputs n and n + 8 of four tiles. Element m of the result has, for each tile,
// output n + 8 (m / 2) at the eight inputs from 8 (m % 2).
std::array<FourWords, 4> UnshuffleOutputs(const uint32_t* words) {
  std::array<FourWords, 4> outputs = {};
#pragma GCC unroll 4
  for (size_t pair = 0; pair < 4; ++pair) {
    FourWords stored;
    std::memcpy(&stored, words + 4 * pair, sizeof(stored));
#pragma GCC unroll 4
    for (size_t m = 0; m < 4; ++m) {
      const FourWords apart = (stored >> (4 * m)) & 0x000F000F;
      outputs[m] |= ((apart | (apart >> 12)) & 0xFF) << (8 * pair);
    }
  }
  return outputs;
}

// Runs of tiles cross the sections' borders, so all of the expert is read.
absl::Status ReadCodes(const TensorStore& store, const Table& codes, const Slice& slice,
                       HostMatrix& out) {
  ASSIGN_OR_RETURN(const auto words, codes.ReadAsStored<uint32_t>(store, 0, codes.rows));
  const size_t tiles_across = slice.all_rows() / kTileSide;
  const size_t row_bytes = out.format.row_bytes();
  for (size_t run = 0; run < words.size() / kRunWords; ++run) {
    std::array<std::array<FourWords, 4>, 8> outputs;
    for (size_t n = 0; n < 8; ++n) outputs[n] = UnshuffleOutputs(&words[run * kRunWords + 16 * n]);
    for (size_t lane = 0; lane < 4; ++lane) {
      const size_t tile = 4 * run + lane;
      // A row before the section's first wraps round, and is skipped too.
      const size_t top = tile % tiles_across * kTileSide - slice.first_row();
      const size_t offset = tile / tiles_across * kTileSide / 2;
      for (size_t n = 0; n < kTileSide; ++n) {
        if (std::cmp_greater_equal(top + n, slice.rows)) continue;
        const std::array<uint32_t, 2> inputs = {outputs[n % 8][n / 8 * 2][lane],
                                                outputs[n % 8][n / 8 * 2 + 1][lane]};
        std::memcpy(&out.values[(top + n) * row_bytes + offset], inputs.data(), sizeof(inputs));
      }
    }
  }
  return absl::OkStatus();
}

// Where the scale at `place` in the stored tensor belongs, both being flattened.
size_t UnshuffledPlace(size_t place, bool is_grouped) {
  if (is_grouped) return place / 64 * 64 + place % 64 / 8 + place % 8 * 8;
  return place / 32 * 32 + place % 32 / 8 * 2 + place % 2 + place % 8 / 2 * 8;
}

absl::Status ReadScales(const TensorStore& store, const Table& scales, const Slice& slice,
                        HostMatrix& out) {
  ASSIGN_OR_RETURN(const auto stored, scales.ReadAsStored<uint16_t>(store, 0, scales.rows));
  std::vector<uint16_t> ordered(stored.size());
  for (size_t place = 0; place < stored.size(); ++place) {
    ordered[UnshuffledPlace(place, scales.columns > 1)] = stored[place];
  }
  Transpose({reinterpret_cast<const std::byte*>(&ordered[slice.first_row()]),
             scales.rows * sizeof(uint16_t)},
            scales.columns, slice.rows, sizeof(uint16_t),
            {out.scales.data(), scales.columns * sizeof(uint16_t)});
  return absl::OkStatus();
}

}  // namespace

Recognized RecognizeMarlin(const Module& module, const Slice& slice, const FormatHints& /*hints*/) {
  const bool is_gptq = module.Has("B");
  const std::string_view codes_name = is_gptq ? "B" : "qweight";
  const std::string_view scales_name = is_gptq ? "s" : "scales";
  const Extent packed = ExtentOf(module, codes_name);
  const Extent scaled = ExtentOf(module, scales_name);
  if (!is_gptq && (module.Has("qzeros") || packed.columns != 2 * scaled.columns ||
                   scaled.rows >= packed.rows)) {
    return nullptr;
  }

  QuantizedParts parts(module, slice);
  const uint64_t rows = slice.all_rows();
  ASSIGN_OR_RETURN(const Table codes,
                   parts.Take(codes_name, "I32", {slice.columns / kTileSide, 2 * rows}));
  ASSIGN_OR_RETURN(const Table scales,
                   parts.TakeTransposed(scales_name, "F16, BF16", rows, scaled.rows));
  const std::optional<int> group_size = FindEvenGroupSize(slice.columns, scaled.rows);
  if (!group_size) return UnexplainedScales(*module.Find(scales_name), slice);
  if (rows % kTileSide != 0 || slice.columns % kTileSide != 0 ||
      codes.rows * codes.columns % kRunWords != 0 ||
      rows * scaled.rows % (scaled.rows > 1 ? 64 : 32) != 0) {
    return UnimplementedFormat(module.name, "Marlin tiles that the matrix does not fill");
  }
  parts.Skip("workspace");
  return std::move(parts).Finish(is_gptq ? kGptqName : kAwqName, Encoding::kInt4,
                                 ScalesByGroup(scales, slice, *group_size).group,
                                 [=](const TensorStore& store, HostMatrix& out) {
                                   RETURN_IF_ERROR(ReadCodes(store, codes, slice, out));
                                   return ReadScales(store, scales, slice, out);
                                 });
}

}  // namespace conclave::checkpoint
