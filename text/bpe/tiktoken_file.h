// Kimi's vocabulary, which it ships in place of a tokenizer.json.
#pragma once

#include <filesystem>

#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

inline constexpr const char* kTiktokenFile = "tiktoken.model";

// Reads that file, and the special tokens of tokenizer_config.json, as the tokenizer.json that
// would give the same ids. The file does not say how text is split into words, so the config must
// name Kimi's class, whose way is known.
absl::StatusOr<TokenizerFile> ReadTiktokenFolder(const std::filesystem::path& folder);

}  // namespace conclave::text::bpe
