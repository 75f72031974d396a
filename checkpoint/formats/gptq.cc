// GPTQ at 4 and 8 bits. `qweight` has a column for each output, with several inputs in a word.
// `qzeros` packs outputs, and `g_idx` gives each input's group.
#include "checkpoint/formats/gptq.h"

#include <algorithm>
#include <bit>
#include <string>
#include <utility>

#include "base/arithmetic.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/formats/input_order.h"
#include "checkpoint/formats/quantized_parts.h"
#include "checkpoint/formats/scales.h"
#include "checkpoint/formats/zero_points.h"

namespace conclave::checkpoint {
namespace {

constexpr FormatName kPlainGptqName = {"GPTQ", "gptq, gptq_marlin, moe_wna16, auto-round"};

// Version 1 stores zero points less one, and its writers disagree about 0 - 1. GPTQModel subtracts
// from the whole word, so the next field lends. AutoGPTQ fills the rest of the word with ones, and
// its reader adds to each field alone. Where no field is all ones, the two agree.
void AddOneToEachField(std::span<uint32_t> words, int bits, bool written_by_gptqmodel) {
  const uint32_t lowest = bits == 4 ? 0x11111111 : 0x01010101;
  const uint32_t highest = lowest << (bits - 1);
  const auto add_apart = [&](uint32_t word) {
    return ((word & ~highest) + lowest) ^ (word & highest);
  };
  const auto could_be_autogptq = [&](uint32_t word) {
    const uint32_t full_fields = word & ((word & ~highest) + lowest) & highest;
    return full_fields == 0 || std::countr_zero(full_fields) + std::countl_one(word) >= 32;
  };
  const bool apart = !written_by_gptqmodel && std::ranges::all_of(words, could_be_autogptq);
  for (uint32_t& word : words) word = apart ? add_apart(word) : word + lowest;
}

struct GptqConverter {
  Table codes;
  Scales scales;
  PackedZeroPoints zeros;
  std::optional<Table> groups;
  int version = 1;
  bool written_by_gptqmodel = false;

  absl::Status operator()(const TensorStore& store, HostMatrix& out) const {
    RETURN_IF_ERROR(codes.ReadRows(store, scales.first_row, out.format.rows, out.format.row_bytes(),
                                   out.values));
    ASSIGN_OR_RETURN(auto zero_words, zeros.Read(store, out.format));
    if (version == 1) {
      AddOneToEachField(zero_words, BitsPerValue(out.format.encoding), written_by_gptqmodel);
    }
    zeros.Unpack(zero_words, out);
    RETURN_IF_ERROR(scales.Read(store, out));
    if (!groups) return absl::OkStatus();
    ASSIGN_OR_RETURN(const auto group_of, groups->ReadAsStored<int32_t>(store, 0, groups->rows));
    return SortByGroup(group_of, out);
  }
};

bool IsGptq(const TensorsByName& tensors, std::string_view module) {
  const auto codes = tensors.find(fmt::format("{}.qweight", module));
  const auto scales = tensors.find(fmt::format("{}.scales", module));
  return codes != tensors.end() && scales != tensors.end() && !codes->second.shape.empty() &&
         !scales->second.shape.empty() && codes->second.shape.back() == scales->second.shape.back();
}

}  // namespace

Recognized RecognizeGptq(const Module& module, const Slice& slice, const FormatHints& hints) {
  const Extent scaled = ExtentOf(module, "scales");
  const Extent zeroed = ExtentOf(module, "qzeros");
  if (scaled.columns == 0 || ExtentOf(module, "qweight").columns != scaled.columns ||
      zeroed.rows != scaled.rows) {
    return nullptr;
  }
  // The number of outputs gives the width only roughly when it leaves the last word part empty.
  const uint64_t inputs = slice.columns;
  const uint64_t stored_words = ExtentOf(module, "qweight").rows;
  uint64_t bits = 32 * zeroed.columns / scaled.columns;
  for (const uint64_t width : {8, 4}) {
    if (stored_words == DivideRoundingUp(inputs * width, 32)) bits = width;
  }
  if (bits != 4 && bits != 8)
    return UnimplementedFormat(module.name, fmt::format("{}-bit GPTQ", bits));
  if (hints.gptq_version == 0) {
    return absl::UnknownError(fmt::format(
        "{}: expected config.json to say whether GPTQ's zero points are of version 1 or 2, found a "
        "quant_method that does not. Set it to gptq, with checkpoint_format gptq or gptq_v2",
        Printable(module.name)));
  }

  QuantizedParts parts(module, slice);
  const uint64_t rows = slice.all_rows();
  GptqConverter convert = {.version = hints.gptq_version,
                           .written_by_gptqmodel = hints.written_by_gptqmodel};
  ASSIGN_OR_RETURN(convert.codes, parts.TakeTransposed("qweight", "I32", rows,
                                                       DivideRoundingUp(inputs * bits, 32)));
  ASSIGN_OR_RETURN(const Table scales,
                   parts.TakeTransposed("scales", kFloatTypes, rows, scaled.rows));
  const std::optional<int> group_size = FindGroupSize(slice.columns, scaled.rows, hints.group_size);
  if (!group_size) return UnexplainedScales(*module.Find("scales"), slice);
  convert.scales = ScalesByGroup(scales, slice, *group_size);
  ASSIGN_OR_RETURN(
      convert.zeros.table,
      parts.TakeTransposed("qzeros", "I32", DivideRoundingUp(rows * bits, 32), scaled.rows));
  convert.zeros.first_row = slice.first_row();
  if (module.Has("g_idx")) {
    ASSIGN_OR_RETURN(convert.groups, parts.Take("g_idx", "I32", {inputs}));
  }

  Grouping group = convert.scales.group;
  group.has_zero_points = true;
  group.is_permuted = convert.groups.has_value();
  return std::move(parts).Finish(kPlainGptqName, bits == 4 ? Encoding::kInt4 : Encoding::kInt8,
                                 group, convert);
}

std::optional<int> SampleGptqVersion(const TensorStore& store) {
  constexpr std::string_view kSuffix = ".qzeros";
  constexpr uint64_t kSampleBytes = 4096;
  const Tensor* largest = nullptr;
  for (const auto& [name, tensor] : store.tensors()) {
    const std::string_view text = name;
    if (text.ends_with(kSuffix) && tensor.bytes > (largest != nullptr ? largest->bytes : 0) &&
        IsGptq(store.tensors(), text.substr(0, text.size() - kSuffix.size()))) {
      largest = &tensor;
    }
  }
  if (largest == nullptr) return std::nullopt;
  std::vector<uint8_t> sample(std::min(kSampleBytes, largest->bytes));
  // A file that cannot be read fails the load that follows, with its name.
  if (!store.Read(*largest, {}, std::as_writable_bytes(std::span(sample))).ok() ||
      std::cmp_not_equal(std::ranges::count(sample, sample.front()), sample.size())) {
    return std::nullopt;
  }
  if (sample.front() == 0x77 || sample.front() == 0x7F) return 1;
  if (sample.front() == 0x88 || sample.front() == 0x80) return 2;
  return std::nullopt;
}

}  // namespace conclave::checkpoint
