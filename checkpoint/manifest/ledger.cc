#include "checkpoint/manifest/ledger.h"

#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/manifest/leftovers.h"

namespace conclave::checkpoint {
namespace {

bool IsTransposed(const Module& module, Slice slice) {
  slice.transposed = true;
  const Module::Part* weight = module.Find("weight");
  return weight != nullptr && weight->tensor->shape == slice.ModuleShape();
}

}  // namespace

Module Ledger::FindModule(std::string_view prefix, std::string_view name) const {
  Module module = {.name = fmt::format("{}{}", prefix, name)};
  CollectParts(module, '.');
  return module;
}

Module Ledger::FindFusedModule(std::string_view prefix, std::string_view name) const {
  Module module = FindModule(prefix, name);
  if (const auto bare = tensors_.find(module.name); bare != tensors_.end()) {
    module.parts.push_back({.suffix = "weight", .name = bare->first, .tensor = &bare->second});
  }
  CollectParts(module, '_');
  // compressed-tensors joins its suffixes to the name of the tensor that it packs.
  if (module.Find("packed") == nullptr) return module;
  for (Module::Part& part : module.parts) {
    for (const std::string_view usual : {"weight_packed", "weight_scale", "weight_zero_point",
                                         "weight_shape", "weight_global_scale"}) {
      if (part.suffix == usual.substr(usual.find('_') + 1)) part.suffix = usual;
    }
  }
  return module;
}

bool Ledger::Add(const model::WeightId& id, const Module& module, const Slice& slice) {
  Recognized matrix = RecognizeMatrix(module, slice, hints_);
  if (!matrix.ok()) {
    Report(matrix.status());
    // The fault covers the module's other tensors too.
    for (const Module::Part& part : module.parts) accounted_.insert(part.tensor);
    return false;
  }
  for (const Tensor* tensor : (*matrix)->tensors()) accounted_.insert(tensor);
  manifest_.emplace(id, *std::move(matrix));
  return true;
}

void Ledger::AddFusedExperts(int layer, const Module& gate_up, const Module& down,
                             const model::MlpTensors& moe, int hidden_size, bool alternates) {
  Slice inward = {.rows = moe.width, .columns = hidden_size, .experts = moe.experts, .sections = 2};
  Slice outward = {.rows = hidden_size, .columns = moe.width, .experts = moe.experts};
  // One of the two may be square, but never both.
  const bool transposed =
      2 * moe.width != hidden_size ? IsTransposed(gate_up, inward) : IsTransposed(down, outward);
  inward.transposed = outward.transposed = transposed;
  inward.alternates = alternates;

  if (AddStack(model::kGate, layer, gate_up, inward)) {
    inward.section = 1;
    AddStack(model::kUp, layer, gate_up, inward);
  }
  AddStack(model::kDown, layer, down, outward);
}

void Ledger::AddHostTable(const model::WeightId& id, Module module, const Slice& slice) {
  // The shards of one table may share a scale, which then lies beside them.
  const auto shared =
      tensors_.find(module.name.substr(0, module.name.rfind('.')) + ".weight_scale");
  if (module.parts.size() == 1 && shared != tensors_.end()) {
    module.parts.push_back({"weight_scale", shared->first, &shared->second});
  }
  if (!Add(id, module, slice)) return;
  const StoredMatrix& table = *manifest_.at(id);
  const MatrixFormat format = table.format();
  const std::vector<const Tensor*> tensors = table.tensors();
  const bool is_as_stored =
      !format.is_quantized() ||
      (format.encoding == Encoding::kFloat8 && tensors.size() == 2 &&
       tensors.back()->bytes == format.groups() * BytesPerScale(format.group.scale_type));
  if (is_as_stored) return;
  Report(UnimplementedFormat(module.name,
                             fmt::format("an n-gram table in {}", table.format_name().text)));
}

void Ledger::AddIntegers(const model::WeightId& id, const std::string& name, const Shape& shape) {
  const auto* found = Take(name, shape);
  if (found == nullptr) return;
  std::unique_ptr<StoredMatrix> row = IntegerBitsRow(found->second);
  if (!row) return Report(MistypedTensor(name, found->second, "I64"));
  manifest_.emplace(id, std::move(row));
}

void Ledger::AddValues(const model::WeightId& id, const std::string& name, const Shape& shape,
                       int sections, int section) {
  const auto* found = Take(name, shape);
  if (found == nullptr) return;
  std::unique_ptr<StoredMatrix> row = FloatRow(found->second, sections, section);
  if (!row) return Report(MistypedTensor(name, found->second));
  manifest_.emplace(id, std::move(row));
}

void Ledger::AddExpertNumbers(const model::WeightId& id, const std::string& name,
                              const Shape& shape, int experts) {
  const auto* found = Take(name, shape);
  if (found == nullptr) return;
  Recognized row = ExpertNumberRow(found->first, found->second, experts);
  if (!row.ok()) return Report(row.status());
  manifest_.emplace(id, *std::move(row));
}

void Ledger::SetAside(std::string_view prefix, std::string_view reason) {
  size_t count = 0;
  for (auto each = tensors_.lower_bound(prefix);
       each != tensors_.end() && each->first.starts_with(prefix); ++each) {
    if (accounted_.insert(&each->second).second) ++count;
  }
  if (count == 0) return;
  findings_.AddNotice(prefix, fmt::format("set aside {} tensor{} under {}*: {}", count,
                                          count == 1 ? "" : "s", Printable(prefix), reason));
}

Manifest Ledger::Close(std::string_view family) && {
  for (const auto& leftover : tensors_) {
    const auto& [name, tensor] = leftover;
    if (accounted_.contains(&tensor)) continue;
    if (const auto reason = WhyHarmless(leftover, tensors_, hints_)) {
      findings_.AddNotice(*reason, fmt::format("set aside {}: {}", Printable(name), *reason));
      continue;
    }
    const std::string_view advice = AdviceOnLeftover(name);
    findings_.AddFault(
        advice,
        fmt::format("{}: expected no such tensor in this {} model, found one of shape {} that "
                    "could change its output. {}",
                    Printable(name), family, ShapeText(tensor.shape), advice));
  }
  return std::move(manifest_);
}

const TensorsByName::value_type* Ledger::Take(const std::string& name, const Shape& shape) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    Report(MissingTensor(name, shape));
    return nullptr;
  }
  accounted_.insert(&found->second);
  if (found->second.shape == shape) return &*found;
  Report(MisshapenTensor(name, shape, found->second));
  return nullptr;
}

// Stops at a fault, which every other expert in the stack would repeat.
bool Ledger::AddStack(const char* role, int layer, const Module& module, Slice slice) {
  for (slice.expert = 0; slice.expert < slice.experts; ++slice.expert) {
    if (!Add({role, layer, slice.expert}, module, slice)) return false;
  }
  return true;
}

void Ledger::CollectParts(Module& module, char separator) const {
  const std::string start = module.name + separator;
  for (auto part = tensors_.lower_bound(start);
       part != tensors_.end() && part->first.starts_with(start); ++part) {
    const std::string_view name = part->first;
    module.parts.push_back(
        {.suffix = name.substr(start.size()), .name = name, .tensor = &part->second});
  }
}

void Ledger::Report(const absl::Status& fault) {
  findings_.AddFault(absl::StatusCodeToString(fault.code()), Message(fault));
}

}  // namespace conclave::checkpoint
