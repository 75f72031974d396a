#include "text/jinja/strings.h"

#include <utf8proc.h>

#include <algorithm>
#include <cstring>

#include "base/unicode.h"
#include "text/jinja/error.h"
#include "text/jinja/printing.h"

namespace conclave::text::jinja {
namespace {

bool IsLineBreak(char32_t character) {
  return std::u32string_view(U"\n\v\f\r\x1C\x1D\x1E\x85\u2028\u2029").find(character) != kAbsent;
}

Items SplitAtSpaces(std::string_view text, int64_t limit) {
  Budget::SpendOnScan(text.size());
  Items words;
  for (text = TrimStart(text, IsSpace); !text.empty(); --limit) {
    const std::string_view rest =
        limit == 0 ? "" : TrimStart(text, [](char32_t character) { return !IsSpace(character); });
    words.emplace_back(text.substr(0, text.size() - rest.size()));
    text = TrimStart(rest, IsSpace);
  }
  return words;
}

// Sigma has another small form at the end of a word.
void AppendLowercaseAt(std::string_view text, size_t start, std::string& lower) {
  size_t end = start;
  const char32_t character = NextCharacter(text, end);
  if (character == U'Σ' && start > 0 && IsCased(PreviousCharacter(text, start)) &&
      (end == text.size() || !IsCased(NextCharacter(text, end)))) {
    AppendCharacter(U'ς', lower);
  } else {
    AppendLowercase(character, lower);
  }
}

}  // namespace

bool IsSpace(char32_t character) {
  return IsWhiteSpace(character) || (character >= 0x1C && character <= 0x1F);
}

size_t Find(std::string_view text, std::string_view part, size_t from) {
  // Unlike string_view::find, memmem is linear in the worst case.
  const void* found = memmem(text.data() + from, text.size() - from, part.data(), part.size());
  const size_t offset = found == nullptr ? kAbsent : static_cast<const char*>(found) - text.data();
  Budget::Spend(1 + ((std::min(offset, text.size()) - from + part.size()) / 16));
  return offset;
}

size_t FindLast(std::string_view text, std::string_view part) {
  const size_t offset = Find(Reverse(text), Reverse(part));
  return offset == kAbsent ? kAbsent : text.size() - offset - part.size();
}

size_t OffsetOf(std::string_view text, int64_t index) {
  size_t offset = 0;
  for (; index > 0 && offset < text.size(); --index) NextCharacter(text, offset);
  Budget::SpendOnScan(offset);
  return offset;
}

std::string_view Strip(std::string_view text, const Value& characters, Sides sides) {
  const auto strips = [&](char32_t character) {
    Budget::Spend(1);
    if (characters.is(Type::kNone)) return IsSpace(character);
    std::string spelling;
    AppendCharacter(character, spelling);
    return Find(characters.string(), spelling) != kAbsent;
  };
  if (sides != Sides::kEnd) text = TrimStart(text, strips);
  return sides == Sides::kStart ? text : TrimEnd(text, strips);
}

Items Split(std::string_view text, const Value& separator, int64_t limit) {
  if (separator.is(Type::kNone)) return SplitAtSpaces(text, limit);
  if (separator.string().empty()) Fail("the separator is empty");
  Items parts;
  for (; limit != 0; --limit) {
    const size_t end = Find(text, separator.string());
    if (end == kAbsent) break;
    parts.emplace_back(text.substr(0, end));
    text.remove_prefix(end + separator.string().size());
  }
  parts.emplace_back(text);
  return parts;
}

Items SplitFromEnd(std::string_view text, const Value& separator, int64_t limit) {
  const Value mirrored = separator.is(Type::kNone) ? separator : Reverse(separator.string());
  Items parts = Split(Reverse(text), mirrored, limit);
  std::ranges::reverse(parts);
  for (Value& part : parts) part = Reverse(part.string());
  return parts;
}

Items SplitLines(std::string_view text, bool keep_ends) {
  Budget::SpendOnScan(text.size());
  Items lines;
  while (!text.empty()) {
    const auto in_line = [](char32_t character) { return !IsLineBreak(character); };
    const size_t size = text.size() - TrimStart(text, in_line).size();
    size_t end = size;
    if (text.substr(end).starts_with("\r\n")) ++end;
    if (end < text.size()) NextCharacter(text, end);
    lines.emplace_back(text.substr(0, keep_ends ? end : size));
    text.remove_prefix(end);
  }
  return lines;
}

std::string Replace(std::string_view text, std::string_view old, std::string_view replacement,
                    int64_t limit) {
  StringBuilder replaced;
  for (size_t from = 0; limit != 0; --limit) {
    const size_t start = Find(text, old, from);
    if (start == kAbsent) break;
    replaced << text.substr(0, start) << replacement;
    text.remove_prefix(start + old.size());
    if (text.empty()) break;
    // The empty string is found once before each character, and once at the end.
    if (old.empty()) from = OffsetOf(text, 1);
  }
  return (replaced << text).Finish();
}

std::string Reverse(std::string_view text) {
  Budget::SpendOnScan(text.size());
  std::string reversed;
  for (size_t at = text.size(); at > 0;) AppendCharacter(PreviousCharacter(text, at), reversed);
  return reversed;
}

bool IsCased(char32_t character) {
  const auto category = utf8proc_category(static_cast<utf8proc_int32_t>(character));
  return category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_LT;
}

std::string Lower(std::string_view text) {
  Budget::SpendOnScan(text.size());
  std::string lower;
  for (size_t at = 0; at < text.size(); NextCharacter(text, at)) AppendLowercaseAt(text, at, lower);
  return lower;
}

std::string Upper(std::string_view text) {
  Budget::SpendOnScan(text.size());
  std::string upper;
  for (size_t at = 0; at < text.size();) AppendUppercase(NextCharacter(text, at), upper);
  return upper;
}

std::string Capitalize(std::string_view text, bool (*ends_word)(char32_t)) {
  Budget::SpendOnScan(text.size());
  std::string capitalized;
  bool starts_word = true;
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const char32_t character = NextCharacter(text, end);
    if (std::exchange(starts_word, ends_word(character))) {
      AppendUppercase(character, capitalized);
    } else {
      AppendLowercaseAt(text, start, capitalized);
    }
  }
  return capitalized;
}

Value EscapeHtml(const Value& value) {
  if (value.is_markup()) return value;
  std::string text = ToText(value).string();
  for (const auto& [character, entity] :
       {std::pair("&", "&amp;"), {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}}) {
    text = Replace(text, character, entity, -1);
  }
  return Value::Markup(std::move(text));
}

}  // namespace conclave::text::jinja
