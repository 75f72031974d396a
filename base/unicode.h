// Characters in UTF-8 text. Except where a function says otherwise, the text must be well formed.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace conclave {

// The first sequence of some bytes: a character, or as much of one as is there.
struct Utf8Sequence {
  enum class Kind : uint8_t { kCharacter, kIllFormed, kIncomplete };
  Kind kind;
  size_t size;
};

// These two take any bytes. `bytes` must not be empty.
Utf8Sequence FirstSequence(std::string_view bytes);
size_t ValidUtf8PrefixSize(std::string_view text);

inline bool IsUtf8(std::string_view text) { return ValidUtf8PrefixSize(text) == text.size(); }
inline bool StartsCharacter(char byte) { return (byte & 0xC0) != 0x80; }

// Return the character after or before `offset`, and move `offset` over it.
char32_t NextCharacter(std::string_view text, size_t& offset);
char32_t PreviousCharacter(std::string_view text, size_t& offset);

void AppendCharacter(char32_t character, std::string& text);
size_t CountCharacters(std::string_view text);

// Remove characters for as long as `matches` holds.
template <typename Predicate>
std::string_view TrimStart(std::string_view text, const Predicate& matches) {
  size_t start = 0;
  for (size_t next = 0; next < text.size() && matches(NextCharacter(text, next));) start = next;
  return text.substr(start);
}

template <typename Predicate>
std::string_view TrimEnd(std::string_view text, const Predicate& matches) {
  size_t end = text.size();
  for (size_t next = end; next > 0 && matches(PreviousCharacter(text, next));) end = next;
  return text.substr(0, end);
}

// Unicode's White_Space property.
bool IsWhiteSpace(char32_t character);

// Full case mappings, in which one character may become several. Context is not considered.
void AppendLowercase(char32_t character, std::string& text);
void AppendUppercase(char32_t character, std::string& text);

struct NormalForm {
  bool composed;
  bool compatible;
};

// Takes O(n log n) time, even on a long run of combining marks.
std::string ToNormalForm(std::string_view text, NormalForm form);

}  // namespace conclave
