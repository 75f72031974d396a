#include "text/detokenizer.h"

#include <algorithm>
#include <utility>

#include "base/unicode.h"

namespace conclave::text {
namespace {

constexpr std::string_view kReplacementCharacter = "\uFFFD";

// Consumes all of `bytes` but an incomplete last character.
std::string ConsumeCharacters(std::string_view& bytes) {
  std::string text;
  while (!bytes.empty()) {
    const auto [kind, size] = FirstSequence(bytes);
    if (kind == Utf8Sequence::Kind::kIncomplete) break;
    text += kind == Utf8Sequence::Kind::kCharacter ? bytes.substr(0, size) : kReplacementCharacter;
    bytes.remove_prefix(size);
  }
  return text;
}

}  // namespace

std::string ToValidUtf8(std::string_view bytes) {
  std::string text = ConsumeCharacters(bytes);
  if (!bytes.empty()) text += kReplacementCharacter;
  return text;
}

std::string Detokenizer::Push(int32_t token) {
  const std::string_view token_bytes = tokenizer_->TokenBytes(token);
  if (token_bytes.empty() || Skips(token)) return {};
  if (std::exchange(options_.starts_text, false)) {
    incomplete_character_ = tokenizer_->OpeningBytes(token);
  } else {
    incomplete_character_ += token_bytes;
  }
  std::string_view rest = incomplete_character_;
  std::string text = ConsumeCharacters(rest);
  incomplete_character_.erase(0, incomplete_character_.size() - rest.size());
  return text;
}

std::string Detokenizer::Flush() { return ToValidUtf8(std::exchange(incomplete_character_, {})); }

bool Detokenizer::Skips(int32_t token) const {
  return options_.skip_special_tokens && tokenizer_->IsSpecial(token) &&
         !std::ranges::binary_search(options_.kept_tokens, token);
}

}  // namespace conclave::text
