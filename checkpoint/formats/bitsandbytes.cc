// bitsandbytes' NF4 and FP4. The weight is flattened, with the even code in the high half of a
// byte, and each block has a scale. The scales may be quantized in turn.

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <numeric>
#include <string>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/arithmetic.h"
#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/repack.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kBitsandbytesName = {"bitsandbytes", "bitsandbytes"};
constexpr uint64_t kNestedBlock = 256;
constexpr uint64_t kMaxStateBytes = 1 << 16;

template <typename Value>
absl::StatusOr<std::vector<Value>> ReadValues(const TensorStore& store, const Tensor& tensor,
                                              uint64_t first, uint64_t count) {
  std::vector<Value> values(count);
  RETURN_IF_ERROR(store.Read(tensor, {.offset = first * sizeof(Value)},
                             std::as_writable_bytes(std::span(values))));
  return values;
}

struct BitsandbytesConverter {
  Slice slice;
  uint64_t block = 0;
  const Tensor* codes = nullptr;
  const Tensor* state = nullptr;
  const Tensor* table = nullptr;
  const Tensor* scales = nullptr;
  const Tensor* nested_table = nullptr;  // null unless the scales are quantized
  const Tensor* nested_scales = nullptr;

  absl::Status operator()(const TensorStore& store, HostMatrix& out) const {
    ASSIGN_OR_RETURN(const float nested_offset, CheckState(store));
    const uint64_t first = (slice.all_rows() * slice.expert + slice.first_row()) * slice.columns;
    RETURN_IF_ERROR(store.Read(*codes, {.offset = first / 2}, out.values));
    SwapNibbles(out.values);
    RETURN_IF_ERROR(store.Read(*table, {}, std::as_writable_bytes(std::span(out.table))));
    if (!std::ranges::all_of(out.table, [](float value) { return std::isfinite(value); })) {
      return DataLoss(
          "expected a finite quant_map, found NaN or infinity. Quantize the model again");
    }

    // Blocks may cross rows, so several groups may share one.
    const uint64_t group_size = out.format.group.columns;
    const uint64_t groups = out.format.groups();
    const uint64_t first_block = first / block;
    const uint64_t blocks = DivideRoundingUp(first + groups * group_size, block) - first_block;
    ASSIGN_OR_RETURN(const auto by_block, ReadScales(store, first_block, blocks, nested_offset));
    const int block_bits = std::countr_zero(block);
    for (uint64_t group = 0; group < groups; ++group) {
      const float& scale = by_block[((first + group * group_size) >> block_bits) - first_block];
      std::memcpy(&out.scales[group * sizeof(float)], &scale, sizeof(float));
    }
    return absl::OkStatus();
  }

  // Headers cannot show the shape, since the weight is flat. Returns the nested scales' offset.
  absl::StatusOr<float> CheckState(const TensorStore& store) const {
    ASSIGN_OR_RETURN(const auto bytes, ReadValues<char>(store, *state, 0, state->bytes));
    const std::string_view text(bytes.data(), bytes.size());
    Json found = ParseJson(text).value_or(Json());
    if (found.is_object() && found["shape"] == Json(slice.ModuleShape()) &&
        found["blocksize"] == block) {
      if (nested_table == nullptr) return 0.0F;
      if (found["nested_blocksize"] == kNestedBlock && found["nested_offset"].is_number()) {
        return found["nested_offset"].get<float>();
      }
    }
    return DataLoss(
        "expected a quant_state for shape {} in blocks of {}, found {}. Check that config.json "
        "belongs to these weights",
        ShapeText(slice.ModuleShape()), block, Printable(text, 200));
  }

  absl::StatusOr<std::vector<float>> ReadScales(const TensorStore& store, uint64_t first,
                                                uint64_t count, float offset) const {
    if (nested_table == nullptr) return ReadValues<float>(store, *scales, first, count);
    const uint64_t first_outer = first / kNestedBlock;
    const uint64_t outer_count = DivideRoundingUp(first + count, kNestedBlock) - first_outer;
    ASSIGN_OR_RETURN(const auto inner, ReadValues<uint8_t>(store, *scales, first, count));
    ASSIGN_OR_RETURN(const auto levels, ReadValues<float>(store, *nested_table, 0, 256));
    ASSIGN_OR_RETURN(const auto outer,
                     ReadValues<float>(store, *nested_scales, first_outer, outer_count));
    std::vector<float> values(count);
    for (uint64_t i = 0; i < count; ++i) {
      values[i] = levels[inner[i]] * outer[(first + i) / kNestedBlock - first_outer] + offset;
    }
    return values;
  }
};

}  // namespace

Recognized RecognizeBitsandbytes(const Module& module, const Slice& slice,
                                 const FormatHints& /*hints*/) {
  // The parts of fused experts hang on the bare name.
  const auto is_sign = [](const Module::Part& part) {
    return part.suffix.ends_with("absmax") || part.suffix.ends_with("quant_map");
  };
  const auto sign = std::ranges::find_if(module.parts, is_sign);
  if (sign == module.parts.end()) return nullptr;
  const std::string stem = sign->suffix.starts_with("weight.") ? "weight." : "";

  // The parts are flat, and span all experts.
  const Slice flat = {.rows = slice.rows, .columns = slice.columns};
  QuantizedParts parts(module, flat);
  const auto take = [&](std::string_view name, std::string_view type,
                        uint64_t size) -> absl::StatusOr<const Tensor*> {
    ASSIGN_OR_RETURN(const Table values, parts.Take(stem + std::string(name), type, {size}));
    return values.tensor;
  };

  const uint64_t count = std::max(slice.experts, 1) * slice.all_rows() * slice.columns;
  // bnb_4bit_quant_storage gives the same bytes another type.
  ASSIGN_OR_RETURN(const Module::Part* const codes, parts.Take("weight", "U8, I8, F32, BF16, F16"));
  if (codes->tensor->bytes != DivideRoundingUp(count, 2)) {
    return MisshapenTensor(codes->name, {DivideRoundingUp(count, 2), 1}, *codes->tensor);
  }
  const std::string fp4_state = stem + "quant_state.bitsandbytes__fp4";
  ASSIGN_OR_RETURN(
      const Module::Part* const state,
      parts.Take(module.Has(fp4_state) ? fp4_state : stem + "quant_state.bitsandbytes__nf4", "U8"));
  if (state->tensor->bytes > kMaxStateBytes) {
    return MisshapenTensor(state->name, {kMaxStateBytes}, *state->tensor);
  }

  const Module::Part* scales = module.Find(stem + "absmax");
  const bool is_nested = module.Has(stem + "absmax", "U8");
  const uint64_t blocks = scales != nullptr ? scales->tensor->bytes / (is_nested ? 1 : 4) : 0;
  BitsandbytesConverter convert = {
      .slice = slice,
      .block = blocks > 1 ? std::bit_ceil(DivideRoundingUp(count, blocks)) : 64,
      .codes = codes->tensor,
      .state = state->tensor};
  ASSIGN_OR_RETURN(convert.table, take("quant_map", "F32", 16));
  ASSIGN_OR_RETURN(convert.scales,
                   take("absmax", "F32, U8", DivideRoundingUp(count, convert.block)));
  if (is_nested) {
    ASSIGN_OR_RETURN(convert.nested_table, take("nested_quant_map", "F32", 256));
    ASSIGN_OR_RETURN(convert.nested_scales,
                     take("nested_absmax", "F32", DivideRoundingUp(blocks, kNestedBlock)));
  }
  const Grouping group = {.rows = 1,
                          .columns = static_cast<int>(std::gcd(convert.block, slice.columns)),
                          .scale_type = ScaleType::kFloat32};
  return std::move(parts).Finish(kBitsandbytesName, Encoding::kTable4, group, convert);
}

}  // namespace conclave::checkpoint
