#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/tokenizer.h"

namespace conclave::frontend {

// Each token is one byte, so tests can spell tokens as text.
class ByteTokenizer final : public text::Tokenizer {
 public:
  ByteTokenizer() {
    for (int byte = 0; byte < 256; ++byte) bytes_ += static_cast<char>(byte);
  }
  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view text, bool /*add*/) const override {
    std::vector<int32_t> tokens;
    for (const char byte : text) tokens.push_back(static_cast<uint8_t>(byte));
    return tokens;
  }
  std::string_view TokenBytes(int32_t token) const override { return {&bytes_[token], 1}; }
  bool IsSpecial(int32_t /*token*/) const override { return false; }
  std::optional<int32_t> FindToken(std::string_view /*spelling*/) const override { return {}; }
  int32_t size() const override { return 256; }

 private:
  std::string bytes_;
};

inline const ByteTokenizer& Bytes() {
  static const ByteTokenizer tokenizer;
  return tokenizer;
}

}  // namespace conclave::frontend
