#include "checkpoint/formats/format.h"

#include <algorithm>
#include <array>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "base/word_list.h"
#include "checkpoint/formats/row_choice.h"

namespace conclave::checkpoint {
namespace {

// The first that recognises a module takes it.
constexpr std::array kFormats = {RefuseUnimplemented, RecognizeBitsandbytes,   RecognizeMarlin,
                                 RecognizeAwqGemm,    RecognizeAwqGemv,        RecognizeGptq,
                                 RecognizeFp4,        RecognizePackedIntegers, RecognizeScaledBytes,
                                 RecognizeFloats};

}  // namespace

const Module::Part* Module::Find(std::string_view suffix) const {
  const auto part = std::ranges::find(parts, suffix, &Part::suffix);
  return part == parts.end() ? nullptr : &*part;
}

bool Module::Has(std::string_view suffix, std::string_view types) const {
  const Part* part = Find(suffix);
  return part != nullptr && IsListed(part->tensor->type, types);
}

Shape Slice::ModuleShape() const {
  Shape shape = {all_rows(), static_cast<uint64_t>(columns)};
  if (transposed) std::swap(shape[0], shape[1]);
  if (experts > 0) shape.insert(shape.begin(), experts);
  return shape;
}

Recognized RecognizeMatrix(const Module& module, const Slice& slice, const FormatHints& hints) {
  if (slice.alternates) {
    const Slice both = {.rows = 2 * slice.rows,
                        .columns = slice.columns,
                        .experts = slice.experts,
                        .expert = slice.expert,
                        .transposed = slice.transposed};
    ASSIGN_OR_RETURN(std::unique_ptr<StoredMatrix> whole, RecognizeMatrix(module, both, hints));
    return AlternateRows(std::move(whole), slice.section);
  }
  for (Recognizer* recognize : kFormats) {
    ASSIGN_OR_RETURN(std::unique_ptr<StoredMatrix> matrix, recognize(module, slice, hints));
    if (matrix) return matrix;
  }
  if (const Module::Part* packed = module.Find("qweight")) {
    if (!module.Has("scales")) return MissingCompanion(module, "scales");
    if (!module.Has("qzeros")) return MissingCompanion(module, "qzeros");
    return InvalidArgument(
        "{}: expected the shapes of AWQ or GPTQ, found {} with scales {} and qzeros {}. Download "
        "the weights again",
        Printable(packed->name), ShapeText(packed->tensor->shape),
        ShapeText(module.Find("scales")->tensor->shape),
        ShapeText(module.Find("qzeros")->tensor->shape));
  }
  for (const std::string_view suffix : {"weight_packed", "weight"}) {
    if (const Module::Part* weight = module.Find(suffix)) {
      return UnimplementedFormat(weight->name, fmt::format("{} values", weight->tensor->type));
    }
  }
  if (module.Has("scales")) return MissingCompanion(module, "qweight");
  if (module.Has("weight_shape")) return MissingCompanion(module, "weight_packed");
  return MissingTensor(slice.experts > 0 ? module.name : module.name + ".weight",
                       slice.ModuleShape());
}

absl::Status MissingTensor(std::string_view name, const Shape& expected) {
  return NotFound(
      "{}: expected a tensor of shape {}, found none. Download the weights again, and check that "
      "config.json belongs to them",
      Printable(name), ShapeText(expected));
}

absl::Status MisshapenTensor(std::string_view name, const Shape& expected, const Tensor& found) {
  return InvalidArgument(
      "{}: expected shape {}, found {}. Check that config.json belongs to these weights",
      Printable(name), ShapeText(expected), ShapeText(found.shape));
}

absl::Status MissingCompanion(const Module& module, std::string_view suffix) {
  return DataLoss("{}.{}: expected this tensor beside {}, found none. Download the weights again",
                  Printable(module.name), suffix, Printable(module.parts.front().name));
}

absl::Status MistypedTensor(std::string_view name, const Tensor& found, std::string_view expected) {
  return FailedPrecondition(
      "{}: expected values of type {}, found {}. Download the weights again, or save them in such "
      "a type",
      Printable(name), expected, found.type);
}

absl::Status UnimplementedFormat(std::string_view name, std::string_view format) {
  return Unimplemented(
      "{}: expected a format that docs/checkpoints.md lists, found {}. That is not implemented, "
      "so choose another quantization of the model",
      Printable(name), format);
}

}  // namespace conclave::checkpoint
