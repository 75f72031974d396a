#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/unicode.h"
#include "text/jinja/error.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

using enum Token::Kind;

// Names are compared at every look-up, and a comparison counts as one step.
constexpr size_t kMaxNameBytes = 256;

bool IsAsciiDigit(char32_t character) { return character >= '0' && character <= '9'; }

bool IsNamePart(char32_t character) {
  const char32_t lower = character | 0x20;
  return (lower >= 'a' && lower <= 'z') || character == '_' || IsAsciiDigit(character) ||
         (character >= 0x80 && !IsSpace(character));
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(source), rest_(source) {}

  std::vector<Token> Run() {
    try {
      while (!rest_.empty()) ReadTextAndTag();
    } catch (Error& error) {
      error.line = line_;
      throw;
    }
    Emit(kEnd, "");
    return std::move(tokens_);
  }

 private:
  std::string_view Take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  std::string_view TakeWhile(bool (*matches)(char32_t)) {
    return Take(rest_.size() - TrimStart(rest_, matches).size());
  }

  bool Consume(std::string_view prefix) {
    return rest_.starts_with(prefix) && !Take(prefix.size()).empty();
  }

  void Emit(Token::Kind kind, std::string_view text) {
    tokens_.push_back({kind, std::string(text), line_});
  }

  void ReadTextAndTag() {
    size_t tag = rest_.find('{');
    while (tag != kAbsent && rest_.substr(tag + 1, 1).find_first_of("{%#") != 0) {
      tag = rest_.find('{', tag + 1);
    }
    if (tag == kAbsent) return Emit(kText, Take(rest_.size()));
    const bool is_raw = StartsBareTag(rest_.substr(tag), "raw");
    const std::string_view opening = ReadTextAndOpening(tag);
    if (is_raw) return ReadRaw();
    if (opening == "{#") return SkipComment();
    Emit(kSymbol, opening);
    ReadTag(opening == "{{" ? "}}" : "%}");
  }

  // Emits the text before the tag at `tag`, less the white space that the tag removes.
  std::string_view ReadTextAndOpening(size_t tag) {
    const bool starts_line = rest_.size() == source_.size() || rest_.data()[-1] == '\n';
    std::string_view text = Take(tag);
    const std::string_view opening = Take(2);
    if (Consume("-")) {
      text = TrimEnd(text, IsSpace);
    } else if (!Consume("+") && opening != "{{") {
      const size_t last_line = text.rfind('\n') + 1;
      if ((last_line > 0 || starts_line) && TrimStart(text.substr(last_line), IsSpace).empty()) {
        text = text.substr(0, last_line);
      }
    }
    if (!text.empty()) Emit(kText, text);
    return opening;
  }

  // Also consumes the white space that the closing removes.
  bool ConsumeClosing(const std::string& closing) {
    if (Consume("-" + closing)) {
      TakeWhile(IsSpace);
      return true;
    }
    if (closing == "}}") return Consume(closing);
    return Consume("+" + closing) || Consume(closing + "\n") || Consume(closing);
  }

  void SkipComment() {
    const size_t end = rest_.find("#}");
    if (end == kAbsent) Fail("a comment is not closed");
    Take(end > 0 ? end - 1 : 0);
    while (!ConsumeClosing("#}")) Take(1);
  }

  static bool StartsBareTag(std::string_view text, std::string_view name) {
    if (!text.starts_with("{%")) return false;
    text =
        TrimStart(text.substr(text.starts_with("{%-") || text.starts_with("{%+") ? 3 : 2), IsSpace);
    if (!text.starts_with(name)) return false;
    text = TrimStart(text.substr(name.size()), IsSpace);
    return text.starts_with("%}") || text.starts_with("-%}") || text.starts_with("+%}");
  }

  void ReadRaw() {
    // Unlike other tags, this one keeps the line break that follows it.
    if (Take(rest_.find("%}") + 2).ends_with("-%}")) TakeWhile(IsSpace);
    size_t end = rest_.find("{%");
    while (end != kAbsent && !StartsBareTag(rest_.substr(end), "endraw")) {
      end = rest_.find("{%", end + 1);
    }
    if (end == kAbsent) Fail("raw is not closed by endraw");
    ReadTextAndOpening(end);
    while (!ConsumeClosing("%}")) Take(1);
  }

  void ReadTag(const std::string& closing) {
    const int opening_line = line_;
    // Inside brackets, }} closes two dicts and not the tag.
    for (int open_brackets = 0;;) {
      TakeWhile(IsSpace);
      if (rest_.empty()) Fail("the tag opened on line {} lacks its {}", opening_line, closing);
      const int line = line_;
      if (open_brackets <= 0 && ConsumeClosing(closing)) {
        return tokens_.push_back({kSymbol, closing, line});
      }
      if (rest_.substr(0, 1).find_first_of("([{") == 0) ++open_brackets;
      if (rest_.substr(0, 1).find_first_of(")]}") == 0) --open_brackets;
      ReadToken();
    }
  }

  void ReadToken() {
    if (rest_[0] == '"' || rest_[0] == '\'') return ReadString();
    if (IsAsciiDigit(rest_[0])) return ReadNumber();
    if (const std::string_view name = TakeWhile(IsNamePart); !name.empty()) {
      if (name.size() > kMaxNameBytes) Fail("a name is longer than {} bytes", kMaxNameBytes);
      return Emit(kName, name);
    }
    for (const std::string_view pair : {"//", "**", "==", "!=", "<=", ">="}) {
      if (Consume(pair)) return Emit(kSymbol, pair);
    }
    Emit(kSymbol, Take(1));
  }

  void ReadNumber() {
    const auto continues = [&](std::string_view prefix) {
      return rest_.starts_with(prefix) && rest_.size() > prefix.size() &&
             IsAsciiDigit(rest_[prefix.size()]);
    };
    // In `list.0.1` both numbers are indices.
    const bool is_index = rest_.data()[-1] == '.';
    std::string number(TakeWhile(IsAsciiDigit));
    for (bool more = true; more;) {
      more = false;
      for (const std::string_view link : {"_", ".", "e", "e-", "e+", "E", "E-", "E+"}) {
        if (is_index || !continues(link)) continue;
        Take(link.size());
        number.append(link == "_" ? "" : link).append(TakeWhile(IsAsciiDigit));
        more = true;
      }
    }
    Emit(kNumber, number);
  }

  void ReadString() {
    const std::string_view quote = Take(1);
    const int line = line_;
    std::string text;
    while (!Consume(quote)) {
      if (rest_.empty()) Fail("the string opened on line {} is not closed", line);
      if (Consume("\\")) {
        ReadEscape(text);
      } else {
        text += Take(1);
      }
    }
    tokens_.push_back({kString, std::move(text), line});
  }

  // Python's escapes. One that it does not know keeps its backslash.
  void ReadEscape(std::string& text) {
    if (Consume("\n")) return;
    if (Consume("x")) return AppendCharacter(ReadCode(16, 2), text);
    if (Consume("u")) return AppendCharacter(ReadCode(16, 4), text);
    if (Consume("U")) return AppendCharacter(ReadCode(16, 8), text);
    if (rest_.starts_with('N')) Fail("the escape \\N is not supported");
    const std::string_view next = rest_.substr(0, 3);
    if (const size_t digits = std::min(next.find_first_not_of("01234567"), next.size())) {
      return AppendCharacter(ReadCode(8, digits), text);
    }
    const size_t known = std::string_view("\\'\"abfnrtv").find_first_of(next.substr(0, 1));
    if (known != kAbsent) Take(1);
    text += known == kAbsent ? '\\' : "\\'\"\a\b\f\n\r\t\v"[known];
  }

  char32_t ReadCode(int base, size_t size) {
    const std::string_view digits = Take(size);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, base).ptr;
    if (end != digits.end() || digits.size() != size || code > 0x10FFFF || (code >> 11) == 0x1B) {
      Fail("the escape '{}' is not a character", digits);
    }
    return code;
  }

  const std::string_view source_;
  std::string_view rest_;
  int line_ = 1;
  std::vector<Token> tokens_;
};

}  // namespace

std::vector<Token> Tokenize(std::string_view source) {
  std::string unified = Replace(Replace(source, "\r\n", "\n", -1), "\r", "\n", -1);
  if (unified.ends_with('\n')) unified.pop_back();
  return Lexer(unified).Run();
}

}  // namespace conclave::text::jinja
