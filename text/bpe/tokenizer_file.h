// The contents of tokenizer.json, before they are interpreted.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "base/json.h"
#include "text/bpe/string_table.h"

namespace conclave::text::bpe {

// Tables are indexed by id, so a stray large id must not size them.
inline constexpr int32_t kMaxTokenId = 1 << 22;

// A place in the document, which must outlive it. Its errors name the place.
class Setting {
 public:
  Setting(const Json& value, std::string path);

  // A member that is absent is null.
  Setting operator[](const std::string& key) const;
  bool is_null() const;
  bool is_string() const;
  bool is_object() const;
  // Only an object has any.
  std::vector<std::string> Keys() const;

  // Each takes the fallback in place of null, where there is one.
  absl::StatusOr<std::string> String(std::optional<std::string> fallback = std::nullopt) const;
  absl::StatusOr<bool> Flag(bool fallback) const;
  // From 0 to kMaxTokenId.
  absl::StatusOr<int32_t> Integer() const;
  // Null has none.
  absl::StatusOr<std::vector<Setting>> Items() const;
  // The stages of a component in order: itself, or a Sequence's, which are under `sequence_key`.
  absl::StatusOr<std::vector<Setting>> Stages(const std::string& sequence_key) const;

  // Refuses this setting's value.
  absl::Status Unsupported() const;
  const std::string& path() const { return path_; }

 private:
  absl::Status Mismatch(std::string_view expected) const;

  const Json* value_;
  std::string path_;
};

// The vocabulary and merges would take ten times the memory as JSON values, so they are kept apart.
struct TokenizerFile {
  StringTable spellings;
  std::vector<int32_t> ids;  // one for each spelling
  StringTable merge_halves;  // two for each merge
  std::shared_ptr<const Json> rest;
  // As in tiktoken: any two tokens that spell a third are merged, the lowest such id first.
  bool ids_are_ranks = false;

  Setting operator[](const std::string& key) const { return Setting(*rest, "")[key]; }
};

absl::StatusOr<TokenizerFile> ReadTokenizerFile(const std::filesystem::path& path);

}  // namespace conclave::text::bpe
