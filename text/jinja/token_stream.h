#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/error.h"
#include "text/jinja/lexer.h"

namespace conclave::text::jinja {

// The parsers' place in the tokens. A "word" is a keyword or a symbol.
class TokenStream {
 public:
  explicit TokenStream(std::vector<Token> tokens) : tokens_(std::move(tokens)) {}

  // Past the end, both give the kEnd token.
  const Token& Peek(size_t ahead = 0) const {
    return tokens_[std::min(position_ + ahead, tokens_.size() - 1)];
  }
  const Token& Next() { return tokens_[std::min(position_++, tokens_.size() - 1)]; }

  bool At(Token::Kind kind) const { return Peek().kind == kind; }
  bool At(std::string_view word, size_t ahead = 0) const {
    const Token& token = Peek(ahead);
    return (token.kind == Token::Kind::kName || token.kind == Token::Kind::kSymbol) &&
           token.text == word;
  }

  bool Accept(std::string_view word) {
    if (!At(word)) return false;
    ++position_;
    return true;
  }

  void Expect(std::string_view word) {
    if (!Accept(word)) Reject(fmt::format("'{}'", word));
  }

  const std::string& ExpectName() {
    if (!At(Token::Kind::kName)) Reject("a name");
    return Next().text;
  }

  [[noreturn]] void Reject(std::string_view expected) const {
    if (At(Token::Kind::kEnd)) Fail("expected {}, found the end of the template", expected);
    Fail("expected {}, found '{}'", expected, Peek().text);
  }

  // Calls `parse_element` for each element before `closing`, and consumes that.
  void ParseList(std::string_view closing, const auto& parse_element) {
    while (!Accept(closing)) {
      parse_element();
      if (!Accept(",")) return Expect(closing);
    }
  }

 private:
  std::vector<Token> tokens_;
  size_t position_ = 0;
};

}  // namespace conclave::text::jinja
