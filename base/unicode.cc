#include "base/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

namespace conclave {
namespace {

using CodePoints = std::vector<utf8proc_int32_t>;

void AppendDecomposed(char32_t character, int options, CodePoints& points) {
  std::array<utf8proc_int32_t, 18> parts;  // U+FDFA has the longest decomposition
  const auto count =
      utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character), parts.data(), parts.size(),
                              static_cast<utf8proc_option_t>(options), nullptr);
  points.insert(points.end(), parts.begin(), parts.begin() + count);
}

int CombiningClass(utf8proc_int32_t point) { return utf8proc_get_property(point)->combining_class; }

// utf8proc's own ordering takes quadratic time.
void OrderCombiningMarks(CodePoints& points) {
  const auto is_starter = [](auto point) { return CombiningClass(point) == 0; };
  for (auto run = points.begin(); run != points.end();) {
    run = std::find_if_not(run, points.end(), is_starter);
    const auto run_end = std::find_if(run, points.end(), is_starter);
    if (run_end - run > 1) std::ranges::stable_sort(run, run_end, {}, CombiningClass);
    run = run_end;
  }
}

void MoveNormalized(CodePoints& points, NormalForm form, std::string& text) {
  if (points.size() > 1) OrderCombiningMarks(points);
  if (points.size() > 1 && form.composed) {
    points.resize(utf8proc_normalize_utf32(
        points.data(), std::ssize(points),
        static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE)));
  }
  for (const auto point : points) AppendCharacter(point, text);
  points.clear();
}

}  // namespace

Utf8Sequence FirstSequence(std::string_view bytes) {
  using enum Utf8Sequence::Kind;
  const auto lead = static_cast<uint8_t>(bytes[0]);
  if (lead < 0x80) return {kCharacter, 1};
  if (lead < 0xC2 || lead > 0xF4) return {kIllFormed, 1};
  // The second byte's range excludes overlong forms, surrogates and values past U+10FFFF.
  uint8_t lowest = 0x80;
  uint8_t highest = 0xBF;
  if (lead == 0xE0) lowest = 0xA0;
  if (lead == 0xF0) lowest = 0x90;
  if (lead == 0xED) highest = 0x9F;
  if (lead == 0xF4) highest = 0x8F;
  const size_t size = std::countl_one(lead);
  for (size_t at = 1; at < size; ++at, lowest = 0x80, highest = 0xBF) {
    if (at == bytes.size()) return {kIncomplete, at};
    const auto byte = static_cast<uint8_t>(bytes[at]);
    if (byte < lowest || byte > highest) return {kIllFormed, at};
  }
  return {kCharacter, size};
}

size_t ValidUtf8PrefixSize(std::string_view text) {
  size_t size = 0;
  while (size < text.size()) {
    const Utf8Sequence sequence = FirstSequence(text.substr(size));
    if (sequence.kind != Utf8Sequence::Kind::kCharacter) break;
    size += sequence.size;
  }
  return size;
}

char32_t NextCharacter(std::string_view text, size_t& offset) {
  const auto lead = static_cast<uint8_t>(text[offset++]);
  char32_t character = lead & (0x7F >> std::countl_one(lead));
  while (offset < text.size() && !StartsCharacter(text[offset])) {
    character = (character << 6) | (text[offset++] & 0x3F);
  }
  return character;
}

char32_t PreviousCharacter(std::string_view text, size_t& offset) {
  --offset;
  while (offset > 0 && !StartsCharacter(text[offset])) --offset;
  size_t start = offset;
  return NextCharacter(text, start);
}

void AppendCharacter(char32_t character, std::string& text) {
  if (character < 0x80) return text.push_back(static_cast<char>(character));
  std::array<utf8proc_uint8_t, 4> bytes;
  const auto size = utf8proc_encode_char(static_cast<utf8proc_int32_t>(character), bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), size);
}

size_t CountCharacters(std::string_view text) {
  return std::ranges::count_if(text, [](char byte) { return StartsCharacter(byte); });
}

bool IsWhiteSpace(char32_t character) {
  if (character < 0x80) return character == ' ' || (character >= '\t' && character <= '\r');
  return character == 0x85 ||
         utf8proc_category_string(static_cast<utf8proc_int32_t>(character))[0] == 'Z';
}

void AppendLowercase(char32_t character, std::string& text) {
  AppendCharacter(utf8proc_tolower(static_cast<utf8proc_int32_t>(character)), text);
  // Capital I with a dot above is the only character whose lower case is longer.
  if (character == U'\u0130') AppendCharacter(U'\u0307', text);
}

void AppendUppercase(char32_t character, std::string& text) {
  // utf8proc lacks the mappings to several characters, but case folding expands the same letters.
  const auto point = static_cast<utf8proc_int32_t>(character);
  CodePoints folded;
  if (character >= 0x80 && utf8proc_category(point) != UTF8PROC_CATEGORY_LU) {
    AppendDecomposed(character, UTF8PROC_CASEFOLD, folded);
  }
  if (folded.size() < 2) return AppendCharacter(utf8proc_toupper(point), text);
  for (const auto part : folded) AppendCharacter(utf8proc_toupper(part), text);
}

std::string ToNormalForm(std::string_view text, NormalForm form) {
  const int options = UTF8PROC_DECOMPOSE | (form.compatible ? UTF8PROC_COMPAT : 0);
  std::string normal;
  normal.reserve(text.size());
  CodePoints pending;
  for (size_t at = 0; at < text.size();) {
    const char32_t character = NextCharacter(text, at);
    // Neither ASCII nor U+11A7 joins what precedes it, though utf8proc 2.8 would join the latter.
    if (character < 0x80 || character == 0x11A7) {
      MoveNormalized(pending, form, normal);
      pending.push_back(static_cast<utf8proc_int32_t>(character));
    } else {
      AppendDecomposed(character, options, pending);
    }
  }
  MoveNormalized(pending, form, normal);
  return normal;
}

}  // namespace conclave
