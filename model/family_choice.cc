#include "model/family_choice.h"

#include <algorithm>
#include <optional>
#include <span>
#include <string>

#include <fmt/format.h>

#include "base/printable.h"
#include "model/describe.h"
#include "model/other_models.h"
#include "model/unused_settings.h"

namespace conclave::model {
namespace {

constexpr std::string_view kArchitectures = "architectures";
constexpr std::string_view kModelType = "model_type";

std::vector<std::string_view> Labels(std::span<const Family> families,
                                     std::string_view FamilyLabel::* field) {
  std::vector<std::string_view> labels;
  for (const Family& family : families) {
    labels.insert(labels.end(),
                  {family.text_only.*field, family.multimodal.*field, family.derived.*field});
  }
  std::erase(labels, "");
  return labels;
}

bool HasLabel(const Family& family, std::string_view FamilyLabel::* field, std::string_view label) {
  return !label.empty() && (family.text_only.*field == label || family.multimodal.*field == label ||
                            family.derived.*field == label);
}

const Family* ByModelType(std::span<const Family> families, const Config& config) {
  const std::string type = config.Text(kModelType).value_or("");
  const auto family = std::ranges::find_if(
      families, [&](const Family& each) { return HasLabel(each, &FamilyLabel::model_type, type); });
  return family == families.end() ? nullptr : &*family;
}

// FSDP2 puts its own name before the class's, and transformers saves that.
std::vector<std::string> Architectures(const Config& config) {
  constexpr std::string_view kWrapper = "FSDP";
  std::vector<std::string> names = config.Texts(kArchitectures);
  for (std::string& name : names) {
    if (name.starts_with(kWrapper)) name.erase(0, kWrapper.size());
  }
  return names;
}

const Family* ByArchitecture(std::span<const Family> families, const Config& config) {
  for (const std::string& name : Architectures(config)) {
    for (const Family& family : families) {
      if (HasLabel(family, &FamilyLabel::architecture, name)) return &family;
    }
  }
  return nullptr;
}

void RefuseLabels(const Config& config) {
  const bool by_type = !config.IsSet(kArchitectures) && config.IsSet(kModelType);
  const std::string_view key = by_type ? kModelType : kArchitectures;
  const auto known =
      Labels(AllFamilies(), by_type ? &FamilyLabel::model_type : &FamilyLabel::architecture);
  const std::string expected = fmt::format("one of {}", fmt::join(known, ", "));
  config.IsSet(key) ? config.Refuse(key, expected) : config.Reject(key, expected);
}

// The key of a label that is not one of the family's. Merging tools mix a family's text-only and
// multimodal labels, which changes nothing for text.
std::optional<std::string_view> StrayLabel(const Family& family, const Config& config) {
  if (config.IsSet(kArchitectures) && ByArchitecture({&family, 1}, config) == nullptr) {
    return kArchitectures;
  }
  if (config.IsSet(kModelType) && ByModelType({&family, 1}, config) == nullptr) return kModelType;
  return std::nullopt;
}

// Code that comes with a checkpoint may compute anything from the same tensors.
bool RefuseOwnCode(const Family& family, const Config& config) {
  const Config classes = config.Section("auto_map");
  const std::string_view key =
      classes.IsSet("AutoModelForCausalLM") ? "AutoModelForCausalLM" : "AutoModel";
  const std::optional<std::string> path = classes.Text(key);
  if (!path) return false;
  const std::string name = path->substr(path->rfind('.') + 1);
  if (HasLabel(family, &FamilyLabel::architecture, name)) return false;
  classes.Refuse(key, fmt::format("the class of {}, and no code of the model's own", family.name));
  return true;
}

// transformers goes by the model type and vLLM by the architecture, so either may be the true one.
bool RefuseAnotherModel(const Family& family, const Config& holder, std::string_view key) {
  const std::vector<std::string> labels =
      key == kArchitectures ? Architectures(holder) : holder.Texts(key);
  if (std::ranges::none_of(labels, NamesAnotherModel)) return false;
  holder.Report(key, fmt::format("a label of {}, like the other", family.name),
                "That is another model, which is not implemented. If it is a mistake, correct it");
  return true;
}

// A model that is a family with one change tends to have a setting for that change.
bool RefuseUnknownSettings(const Family& family, const Config& config, std::string_view stray) {
  constexpr size_t kMaxShown = 8;
  Findings trial;
  const ModelDescription model = DescribeModel(family, config.ReportingTo(trial));
  // The caller will find the same faults, and they may have kept settings from being read.
  if (trial.has_faults()) return false;
  std::vector<std::string> keys;
  for (const Config::Entry& entry : UnknownSettings(family, config.TextModel(), model)) {
    if (keys.size() < kMaxShown) keys.push_back(Printable(entry.key, 60));
  }
  if (keys.empty()) return false;
  config.Report(stray, fmt::format("a label of {}, like the other", family.name),
                fmt::format("It may be another model, since {0} does not read {1}. If it is {0}, "
                            "correct the label",
                            family.name, fmt::join(keys, ", ")));
  return true;
}

}  // namespace

std::vector<const Family*> LabelledFamilies(const Config& config) {
  std::vector<const Family*> families = {ByArchitecture(AllFamilies(), config),
                                         ByModelType(AllFamilies(), config)};
  if (families.front() == families.back()) families.pop_back();
  std::erase(families, nullptr);
  if (families.empty()) RefuseLabels(config);
  return families;
}

bool AcceptLabels(const Family& family, const Config& config) {
  const std::optional<std::string_view> stray = StrayLabel(family, config);
  if (RefuseAnotherModel(family, config.Section("text_config"), kModelType)) return false;
  if (!stray) return true;
  if (RefuseAnotherModel(family, config, *stray) || RefuseOwnCode(family, config) ||
      RefuseUnknownSettings(family, config, *stray)) {
    return false;
  }
  config.Warn(*stray, fmt::format("and is not believed: the model is read as {}, which {} names",
                                  family.name, stray == kModelType ? kArchitectures : kModelType));
  return true;
}

const Family* FindFamily(const Config& config) {
  const std::vector<const Family*> families = LabelledFamilies(config);
  return !families.empty() && AcceptLabels(*families.front(), config) ? families.front() : nullptr;
}

bool IsLabelledMultimodal(const Family& family, const Config& config) {
  for (const std::string& name : Architectures(config)) {
    if (HasLabel(family, &FamilyLabel::architecture, name)) {
      return name == family.multimodal.architecture;
    }
  }
  return config.Text(kModelType) == family.multimodal.model_type;
}

}  // namespace conclave::model
