#include "text/tokenizer_settings.h"

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/json.h"
#include "base/status.h"

namespace conclave::text {
namespace {

// A token is spelt as a string or as {"content": string}. Null withdraws it. Other keys also end in
// "_token", such as the flag add_bos_token.
void CollectSpecialTokens(const Json& object, std::map<std::string, std::string>& tokens) {
  for (const auto& [name, value] : object.items()) {
    if (!name.ends_with("_token")) continue;
    const Json& spelling = value.contains("content") ? value["content"] : value;
    if (spelling.is_string()) tokens[name] = spelling.get<std::string>();
    if (spelling.is_null()) tokens.erase(name);
  }
  if (const auto extra = object.find("extra_special_tokens");
      extra != object.end() && extra->is_object()) {
    CollectSpecialTokens(*extra, tokens);
  }
}

using Templates = std::map<std::string, std::string>;

// `chat_template` is the source itself, a list of {"name", "template"}, or an object of sources.
absl::StatusOr<Templates> TemplatesIn(const Json& object, std::string_view file_name) {
  const Json given = object.value("chat_template", Json::object());
  Json named = given.is_object() ? given : Json::object();
  if (given.is_array()) {
    for (const Json& entry : given) {
      if (!entry.contains("name") || !entry["name"].is_string()) {
        return InvalidArgument("{}: chat_template: expected a name for each template", file_name);
      }
      named[entry["name"].get<std::string>()] = entry.value("template", Json());
    }
  } else if (!given.is_object()) {
    named["default"] = given;
  }
  Templates templates;
  for (const auto& [name, source] : named.items()) {
    if (source.is_null()) continue;
    if (!source.is_string()) {
      return InvalidArgument("{}: chat_template: expected a string, found {}", file_name,
                             source.type_name());
    }
    templates[name] = source.get<std::string>();
  }
  return templates;
}

absl::StatusOr<Templates> ReadTemplateFiles(const std::filesystem::path& folder) {
  std::map<std::string, std::filesystem::path> files = {
      {"default", folder / "chat_template.jinja"}};
  std::error_code absent;
  for (const std::filesystem::path& file :
       std::filesystem::directory_iterator(folder / "additional_chat_templates", absent)) {
    if (file.extension() == ".jinja" && !file.filename().string().starts_with('.'))
      files[file.stem()] = file;
  }
  Templates templates;
  for (const auto& [name, file] : files) {
    absl::StatusOr<std::string> source = ReadTextFile(file);
    if (name == "default" && absl::IsNotFound(source.status())) continue;
    ASSIGN_OR_RETURN(templates[name], std::move(source));
  }
  return templates;
}

// The first place that has a default template hides all that the later ones have.
absl::StatusOr<Templates> ReadChatTemplates(const std::filesystem::path& folder,
                                            const Json& config) {
  ASSIGN_OR_RETURN(Templates templates, ReadTemplateFiles(folder));
  if (templates.contains("default")) return templates;
  ASSIGN_OR_RETURN(Templates configured, TemplatesIn(config, "tokenizer_config.json"));
  templates.merge(configured);
  if (templates.contains("default")) return templates;
  // In transformers this file belongs to the processor, so a tokenizer's own template comes first.
  ASSIGN_OR_RETURN(const Json processor, ReadOptionalJsonObject(folder / "chat_template.json"));
  ASSIGN_OR_RETURN(Templates processors, TemplatesIn(processor, "chat_template.json"));
  templates.merge(processors);
  return templates;
}

}  // namespace

absl::StatusOr<TokenizerSettings> ReadTokenizerSettings(const std::filesystem::path& folder) {
  TokenizerSettings settings;
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(folder / "tokenizer_config.json"));
  CollectSpecialTokens(config, settings.special_tokens);
  // The map overrides an old config, but a config that lists its added tokens supersedes the map.
  if (!config.contains("added_tokens_decoder")) {
    ASSIGN_OR_RETURN(const Json map, ReadOptionalJsonObject(folder / "special_tokens_map.json"));
    CollectSpecialTokens(map, settings.special_tokens);
  }
  ASSIGN_OR_RETURN(settings.chat_templates, ReadChatTemplates(folder, config));
  return settings;
}

}  // namespace conclave::text
