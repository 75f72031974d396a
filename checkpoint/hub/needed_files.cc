#include "checkpoint/hub/needed_files.h"

#include <array>
#include <string_view>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

// Kimi's vocabulary, which is read if there is no tokenizer.json.
constexpr const char* kTiktoken = "tiktoken.model";
constexpr std::array kOptionalFiles = {"generation_config.json",  "tokenizer_config.json",
                                       "special_tokens_map.json", "added_tokens.json",
                                       "chat_template.jinja",     "chat_template.json",
                                       "hf_quant_config.json",    "quantize_config.json",
                                       "quant_config.json",       "adapter_config.json"};
constexpr std::string_view kTemplateFolder = "additional_chat_templates/";

bool UsesTiktoken(const FileNames& present) {
  return present.contains(kTiktoken) && !present.contains("tokenizer.json");
}

bool IsNamedTemplate(std::string_view name) {
  return name.starts_with(kTemplateFolder) && name.ends_with(".jinja") &&
         name.find('/', kTemplateFolder.size()) == name.npos;
}

absl::Status ExplainAbsence(const std::string& name, const FileNames& present) {
  if (name == "config.json" && present.contains("adapter_config.json")) {
    return FailedPrecondition(
        "expected a model in the repository, found only an adapter. Merge it into its base model");
  }
  for (const std::string& other : OtherVocabularies()) {
    if (name != "tokenizer.json" || !present.contains(other)) continue;
    return FailedPrecondition(
        "the repository's vocabulary is in {}, a format that is not supported yet. Choose a copy "
        "of the model that has a tokenizer.json",
        other);
  }
  return FailedPrecondition(
      "expected {} in the repository, found no such file. Choose a complete model in "
      "transformers' format",
      Printable(name));
}

}  // namespace

std::vector<std::string> WellKnownFiles(const FileNames& present) {
  std::vector<std::string> names = {"config.json", "tokenizer.json"};
  names.insert(names.end(), kOptionalFiles.begin(), kOptionalFiles.end());
  // The only names that transformers chooses by itself.
  for (const char* name : {"default", "tool_use"}) {
    names.push_back(fmt::format("{}{}.jinja", kTemplateFolder, name));
  }
  names.insert(names.end(), {"model.safetensors", "model.safetensors.index.json"});
  if (present.contains("config.json") && !present.contains("tokenizer.json"))
    names.emplace_back(kTiktoken);
  if (present.contains("adapter_config.json")) {
    names.insert(names.end(), {"adapter_model.safetensors", "adapter_model.bin"});
  }
  return names;
}

FileNames SupersededFiles(const FileNames& present, const std::filesystem::path& snapshot) {
  FileNames names;
  if (WeightFileNames(present, snapshot).ok()) {
    names.insert({"model.safetensors", "model.safetensors.index.json"});
  }
  if (UsesTiktoken(present)) names.insert("tokenizer.json");
  const Json config = ReadJsonObject(snapshot / "tokenizer_config.json").value_or(Json::object());
  if (config.value("added_tokens_decoder", Json()).is_object()) {
    names.insert({"special_tokens_map.json", "added_tokens.json"});
  }
  if (present.contains("chat_template.jinja") ||
      config.value("chat_template", Json()).is_string()) {
    names.insert("chat_template.json");
  }
  return names;
}

std::vector<std::string> OtherVocabularies() {
  return {"tokenizer.model", "tekken.json", "vocab.json"};
}

std::vector<std::string> SmallFiles(const FileNames& present,
                                    const std::filesystem::path& snapshot) {
  std::vector<std::string> names = {"config.json",
                                    UsesTiktoken(present) ? kTiktoken : "tokenizer.json"};
  for (const char* name : kOptionalFiles) {
    if (present.contains(name)) names.emplace_back(name);
  }
  for (const std::string& name : present) {
    if (IsNamedTemplate(name) || name == kChatEncoder) names.push_back(name);
  }
  const std::string named = NamedWeights(snapshot);
  const std::string index =
      named.ends_with(".index.json") && present.contains(named) ? named : ChooseIndex(present);
  if (!index.empty()) names.push_back(index);
  return names;
}

absl::StatusOr<std::vector<std::string>> WeightFileNames(const FileNames& present,
                                                         const std::filesystem::path& snapshot) {
  ASSIGN_OR_RETURN(const WeightFiles chosen, ChooseWeightFiles(present, snapshot));
  return std::vector(chosen.names.begin(), chosen.names.end());
}

std::vector<std::string> WarningsOfFilesLeft(FileNames listed,
                                             const std::vector<std::string>& weights,
                                             const std::filesystem::path& folder) {
  for (const std::string& name : ListFolder(folder).value_or(FileNames())) listed.erase(name);
  Findings findings;
  WarnOfSpareFiles(listed, {weights.begin(), weights.end()}, findings);
  return findings.Warnings();
}

absl::Status CheckListed(const std::vector<std::string>& names, const FileNames& present) {
  for (const std::string& name : names) {
    if (!present.contains(name)) return ExplainAbsence(name, present);
  }
  return absl::OkStatus();
}

}  // namespace conclave::checkpoint
