#pragma once

#include <string>
#include <utility>
#include <vector>

#include "text/tokenizer.h"

namespace conclave::text {

// The special tokens come first.
class ListedTokens final : public Tokenizer {
 public:
  explicit ListedTokens(std::vector<std::string> tokens, int special_count = 1)
      : tokens_(std::move(tokens)), special_count_(special_count) {}

  absl::StatusOr<std::vector<int32_t>> Encode(std::string_view /*text*/,
                                              bool /*add_special_tokens*/) const override {
    return absl::UnimplementedError("only decodes");
  }
  std::string_view TokenBytes(int32_t token) const override { return tokens_[token]; }
  std::string OpeningBytes(int32_t token) const override {
    return tokens_[token].substr(tokens_[token].starts_with(' ') ? 1 : 0);
  }
  bool IsSpecial(int32_t token) const override { return token < special_count_; }
  std::optional<int32_t> FindToken(std::string_view /*spelling*/) const override { return {}; }
  int32_t size() const override { return static_cast<int32_t>(tokens_.size()); }

 private:
  std::vector<std::string> tokens_;
  int special_count_;
};

}  // namespace conclave::text
