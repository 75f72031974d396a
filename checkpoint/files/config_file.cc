#include "checkpoint/files/config_file.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "base/status.h"

namespace conclave::checkpoint {
namespace {

constexpr const char* kTextModel = "text_config";

void Override(Json& settings, Json changes, bool merges_objects) {
  constexpr const char* kRope = "rope_parameters";
  if (changes.contains(kRope) && changes[kRope].is_object()) {
    // The two are one setting to transformers, and the older name would be read first.
    settings.erase("rope_scaling");
    // Whoever changes the scaling means to keep these, which newer configs have nowhere else.
    const Json old = settings.value(kRope, Json());
    for (const char* key : {"rope_theta", "partial_rotary_factor"}) {
      if (old.contains(key)) changes[kRope].emplace(key, old[key]);
    }
  }
  settings.update(changes, merges_objects);
}

}  // namespace

absl::StatusOr<model::Config> ReadConfig(const std::filesystem::path& path, Findings& findings) {
  ASSIGN_OR_RETURN(Json object, ReadJsonObject(path));
  return model::Config(std::move(object), path.filename().string(), findings);
}

absl::StatusOr<Json> ReadModelSettings(const std::filesystem::path& folder,
                                       std::string_view overrides) {
  ASSIGN_OR_RETURN(Json settings, ReadJsonObject(folder / "config.json"));
  if (overrides.empty()) return settings;
  ASSIGN_OR_RETURN(const Json changes, ParseJson(overrides));
  if (!changes.is_object()) return InvalidArgument("the overrides must be a JSON object");
  const bool is_multimodal = settings.contains(kTextModel) && settings[kTextModel].is_object();
  for (const auto& [key, value] : changes.items()) {
    if (is_multimodal && key == kTextModel) {
      if (!value.is_object()) return InvalidArgument("the override of {} must be an object", key);
      Override(settings[kTextModel], value, /*merges_objects=*/true);
    } else {
      const bool is_for_text = is_multimodal && !settings.contains(key);
      Override(is_for_text ? settings[kTextModel] : settings, Json::object({{key, value}}),
               /*merges_objects=*/false);
    }
  }
  return settings;
}

absl::StatusOr<model::Config> ReadModelConfig(const std::filesystem::path& folder,
                                              std::string_view overrides, Findings& findings) {
  ASSIGN_OR_RETURN(Json settings, ReadModelSettings(folder, overrides));
  return model::Config(std::move(settings),
                       overrides.empty() ? "config.json" : "config.json with --hf-overrides",
                       findings);
}

}  // namespace conclave::checkpoint
