// The ways of storing a matrix that are known but not implemented.

#include <algorithm>
#include <array>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/formats/format.h"

namespace conclave::checkpoint {
namespace {

// A part that gives a format away.
struct Signature {
  std::string_view suffix;
  std::string_view types;  // any, when empty
  std::string_view format;
};

constexpr auto kSignatures = std::to_array<Signature>({
    {"SCB", "", "bitsandbytes 8-bit"},
    {"qzeros", "F16", "AutoAWQ GEMV-fast"},
    {"qweight", "I8, I16, I64", "GPTQ in words other than I32"},
    {"pre_quant_scale", "", "ModelOpt AWQ"},
    {"bitmask", "", "sparse compressed-tensors"},
    {"meta", "I16", "sparse Marlin"},
    {"codebooks", "", "AQLM"},
    {"W_q", "", "HQQ"},
    {"q_weight", "", "EXL2"},
    {"trellis", "", "EXL3"},
    {"biases", "", "MLX quantization"},
    {"weight", "U32", "MLX quantization"},
    {"_weight_qdata", "", "torchao"},
});

}  // namespace

Recognized RefuseUnimplemented(const Module& module, const Slice& /*slice*/,
                               const FormatHints& /*hints*/) {
  const auto is_wrapped = [](const Module::Part& part) {
    return part.suffix.starts_with("base_layer.");
  };
  if (std::ranges::any_of(module.parts, is_wrapped)) {
    return Unimplemented(
        "{}: expected a weight, found a base_layer under an adapter. Merge the adapter, as PEFT's "
        "merge_and_unload does, and save the model again",
        Printable(module.name));
  }
  for (const auto& [suffix, types, format] : kSignatures) {
    if (types.empty() ? module.Has(suffix) : module.Has(suffix, types)) {
      return UnimplementedFormat(module.name, format);
    }
  }
  return nullptr;
}

}  // namespace conclave::checkpoint
