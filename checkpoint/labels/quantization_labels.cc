#include "checkpoint/labels/quantization_labels.h"

#include <initializer_list>
#include <string_view>
#include <utility>

#include <absl/strings/ascii.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/config_file.h"

namespace conclave::checkpoint {
namespace {

// The first of `keys` that has a value, or null.
const Json& Find(const Json& object, std::initializer_list<std::string_view> keys) {
  static const Json absent;
  for (const std::string_view key : keys) {
    const auto value = object.find(key);
    if (value != object.end() && !value->is_null()) return *value;
  }
  return absent;
}

std::string Text(const Json& object, std::initializer_list<std::string_view> keys) {
  const Json& value = Find(object, keys);
  return value.is_string() ? absl::AsciiStrToLower(value.get_ref<const std::string&>()) : "";
}

std::optional<int> Size(const Json& value) {
  constexpr double kLargest = 1 << 20;
  if (!value.is_number() || value < 1 || value > kLargest) return std::nullopt;
  return value.get<int>();
}

// One scheme: all of a simple config, or the weights of one of compressed-tensors' groups.
void ReadScheme(const Json& scheme, QuantizationLabels& labels) {
  if (const auto bits = Size(Find(scheme, {"bits", "w_bit", "num_bits"})))
    labels.bits.insert(*bits);
  if (const auto size = Size(Find(scheme, {"group_size", "q_group_size"}))) {
    labels.group_sizes.insert(*size);
  }
  const Json& block = Find(scheme, {"weight_block_size", "block_structure"});
  if (block.is_array() && block.size() == 2 && Size(block[0]) && Size(block[1])) {
    labels.block = {*Size(block[0]), *Size(block[1])};
  }
}

void ReadGroups(const Json& groups, QuantizationLabels& labels) {
  std::set<bool> symmetries;
  labels.reorders_inputs = !groups.empty();
  for (const Json& group : groups) {
    const Json& weights = Find(group, {"weights"});
    ReadScheme(weights, labels);
    symmetries.insert(Find(weights, {"symmetric"}) != false);
    const Json& order = Find(weights, {"actorder"});
    labels.reorders_inputs &= order == "group" || order == "dynamic" || order == true;
    labels.quantizes_activations |= Find(group, {"input_activations"}).is_object();
  }
  if (symmetries.size() == 1) labels.symmetric = *symmetries.begin();
  labels.covers_all_others =
      groups.size() == 1 && Find(groups.front(), {"targets"}) == Json::array({"Linear"});
}

// GPTQModel's `dynamic` maps patterns to other settings, or with "-:" to none.
void ReadOverrides(const Json& overrides, QuantizationLabels& labels) {
  for (const auto& [pattern, scheme] : overrides.items()) {
    if (pattern.starts_with("-:")) labels.exclusions.push_back("re:" + pattern.substr(2));
    ReadScheme(scheme, labels);
  }
}

// AutoRound and ModelOpt can give each module a scheme of its own, which may be plain floats.
void ReadExceptions(const Json& settings, QuantizationLabels& labels) {
  for (const Json& scheme : Find(settings, {"extra_config", "quantized_layers"})) {
    ReadScheme(scheme, labels);
    labels.covers_all_others = false;
  }
}

// What the layout's name says about the zero points of GPTQ's tensors.
std::optional<int> GptqVersion(std::string_view layout) {
  if (layout == "gptq" || layout == "auto_round:auto_gptq") return 1;
  if (layout == "gptq_v2" || layout == "auto_round" || layout == "auto_round:gptqmodel") return 2;
  return std::nullopt;
}

void RefuseUnimplemented(const Json& settings, const std::string& file, Findings& findings) {
  const auto refuse = [&](std::string_view key) {
    findings.AddFault(
        key, fmt::format("{}: expected no {} in the quantization settings, found {}. "
                         "That is not implemented, so choose another quantization of the model",
                         file, key, Printable(Find(settings, {key}).dump(), 100)));
  };
  // Rotations and adapters may have to run beside the weights.
  for (const std::string_view key :
       {"transform_config", "rotation", "rotation_config", "spinquant_config", "adapter"}) {
    const Json& value = Find(settings, {key});
    if (!value.empty() && value != false) refuse(key);
  }
  const std::string sparsity = Text(Find(settings, {"sparsity_config"}), {"format"});
  if (!sparsity.empty() && sparsity != "dense") refuse("sparsity_config");
}

QuantizationLabels Interpret(const Json& settings, std::string file) {
  QuantizationLabels labels = {.file = std::move(file), .method = Text(settings, {"quant_method"})};
  labels.algorithm = Text(settings, {"quant_algo"});
  if (settings.contains("quant_algo") && labels.method.empty()) labels.method = "modelopt";
  if (settings.contains("desc_act") && labels.method.empty()) labels.method = "gptq";
  if (settings.contains("w_bit") && labels.method.empty()) labels.method = "awq";
  if (labels.method == "intel/auto-round") labels.method = "auto-round";
  if (labels.method == "awq") {
    const std::string version = Text(settings, {"version", "format"});
    labels.method += " " + (version.empty() ? "gemm" : version);
  }

  ReadScheme(settings, labels);
  labels.reorders_inputs =
      Find(settings, {"desc_act"}) == true && Find(settings, {"static_groups"}) != true;
  if (const Json& groups = Find(settings, {"config_groups"}); groups.is_object()) {
    ReadGroups(groups, labels);
  }
  if (const Json& overrides = Find(settings, {"dynamic"}); overrides.is_object()) {
    ReadOverrides(overrides, labels);
  }
  ReadExceptions(settings, labels);
  for (const std::string_view key : {"ignore", "modules_to_not_convert", "ignored_layers",
                                     "exclude_modules", "llm_int8_skip_modules"}) {
    for (const Json& entry : Find(settings, {key})) {
      if (entry.is_string()) labels.exclusions.push_back(entry);
    }
  }
  labels.covers_all_others &= Find(settings, {"modules_in_block_to_quantize"}).is_null();

  labels.gptq_version =
      GptqVersion(Text(settings, {"checkpoint_format", "format", "packing_format"}));
  labels.written_by_gptqmodel =
      Find(Find(settings, {"meta"}), {"quantizer"}).dump().find("gptqmodel") != std::string::npos;
  const std::string status = Text(settings, {"quantization_status"});
  labels.saved_uncompressed = !status.empty() && status != "compressed";
  labels.quantizes_activations |= settings.contains("activation_scheme");
  return labels;
}

// The settings in one of the files that may hold them, or null.
const Json& SettingsIn(const Json& contents, std::string_view file) {
  if (file == "hf_quant_config.json") return Find(contents, {"quantization"});
  if (file != "config.json") return contents;
  const Json& outer = Find(contents, {"quantization_config", "compression_config"});
  return outer.is_null() ? Find(Find(contents, {"text_config"}), {"quantization_config"}) : outer;
}

}  // namespace

QuantizationLabels ReadQuantizationLabels(const std::filesystem::path& folder,
                                          std::string_view config_overrides, Findings& findings) {
  // Where two files have a setting, the earlier is believed.
  Json settings = Json::object();
  std::string first_file;
  std::string expert_type;
  for (const std::string file :
       {"config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json"}) {
    const absl::StatusOr<Json> contents = file == "config.json"
                                              ? ReadModelSettings(folder, config_overrides)
                                              : ReadJsonObject(folder / file);
    if (!contents.ok()) {
      if (!absl::IsNotFound(contents.status())) {
        findings.AddFault(file, fmt::format("{}. Correct the file, or download it again",
                                            Message(contents.status())));
      }
      continue;
    }
    const Json& found = SettingsIn(*contents, file);
    // DeepSeek V4 has it at the top, and V4.1 among the other settings.
    if (file == "config.json") expert_type = Text(*contents, {"expert_dtype"});
    if (expert_type.empty()) expert_type = Text(found, {"expert_dtype"});
    if (!found.is_object() || found.empty()) continue;
    RefuseUnimplemented(found, file, findings);
    if (first_file.empty()) first_file = file;
    settings.insert(found.begin(), found.end());
  }
  QuantizationLabels labels = Interpret(settings, first_file);
  labels.expert_type = std::move(expert_type);
  return labels;
}

}  // namespace conclave::checkpoint
