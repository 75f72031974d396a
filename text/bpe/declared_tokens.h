// The tokens that a folder declares outside tokenizer.json, read as transformers reads them.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "text/bpe/added_tokens.h"

namespace conclave::text::bpe {

struct DeclaredTokens {
  // These come after tokenizer.json's, in the order that gives new tokens their ids.
  std::vector<TokenDeclaration> tokens;
  // The spelling of the token that `add_bos_token` puts before every text. It is among `tokens`.
  std::optional<std::string> start_token;
};

// Reads tokenizer_config.json, special_tokens_map.json and added_tokens.json. Any may be absent.
absl::StatusOr<DeclaredTokens> ReadDeclaredTokens(const std::filesystem::path& folder);

}  // namespace conclave::text::bpe
