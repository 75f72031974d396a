#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <absl/status/statusor.h>

namespace conclave::text {

// What a model folder says about text outside tokenizer.json.
struct TokenizerSettings {
  // From "bos_token", "eos_token" and the like to their spellings. Templates see these as
  // variables.
  std::map<std::string, std::string> special_tokens;
  // The sources by name. A lone template is named "default", and base models have none.
  std::map<std::string, std::string> chat_templates;
};

// Reads tokenizer_config.json, special_tokens_map.json, chat_template.jinja, chat_template.json and
// additional_chat_templates/, with transformers' order of precedence. Any of them may be absent.
absl::StatusOr<TokenizerSettings> ReadTokenizerSettings(const std::filesystem::path& folder);

}  // namespace conclave::text
