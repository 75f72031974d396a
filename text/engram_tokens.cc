#include "text/engram_tokens.h"

#include <utf8proc.h>

#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>

#include "base/unicode.h"

namespace conclave::text {
namespace {

bool IsCombiningMark(char32_t character) {
  const utf8proc_category_t category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  return category == UTF8PROC_CATEGORY_MN || category == UTF8PROC_CATEGORY_MC ||
         category == UTF8PROC_CATEGORY_ME;
}

// Without marks, in lower case, and with one space for each run of blanks.
std::string FoldForEngram(std::string_view text) {
  const std::string decomposed = ToNormalForm(text, {.composed = false, .compatible = true});
  std::string folded;
  for (size_t at = 0; at < decomposed.size();) {
    const char32_t character = NextCharacter(decomposed, at);
    if (std::u32string_view(U" \t\r\n").find(character) != std::u32string_view::npos) {
      if (!folded.ends_with(' ')) folded += ' ';
    } else if (!IsCombiningMark(character)) {
      AppendLowercase(character, folded);
    }
  }
  return folded;
}

std::string EngramKey(const Tokenizer& tokenizer, int32_t token) {
  const std::string text = tokenizer.OpeningBytes(token);
  // DeepSeek decodes with replacement, and so cannot tell part of a character from U+FFFD itself.
  if (!IsUtf8(text) || text.find("\uFFFD") != std::string::npos) {
    return std::string(tokenizer.Spelling(token));
  }
  std::string folded = FoldForEngram(text);
  if (folded == " ") return folded;
  const std::string_view trimmed = TrimEnd(TrimStart(folded, IsWhiteSpace), IsWhiteSpace);
  return std::string(trimmed.empty() ? text : trimmed);
}

}  // namespace

std::vector<int32_t> EngramTokenMap(const Tokenizer& tokenizer) {
  absl::flat_hash_map<std::string, int32_t> id_by_key;
  std::vector<int32_t> ids(tokenizer.size());
  for (int32_t token = 0; token < tokenizer.size(); ++token) {
    const auto unused = static_cast<int32_t>(id_by_key.size());
    ids[token] = id_by_key.try_emplace(EngramKey(tokenizer, token), unused).first->second;
  }
  return ids;
}

}  // namespace conclave::text
