#include "text/jinja/parser.h"

#include <algorithm>
#include <initializer_list>

#include "text/jinja/expression_parser.h"
#include "text/jinja/token_stream.h"

namespace conclave::text::jinja {
namespace {

constexpr int kMaxBlockDepth = 100;

class Parser {
 public:
  explicit Parser(std::string_view source) : tokens_(Tokenize(source)), expressions_(tokens_) {}

  Block ParseTemplate() {
    try {
      return ParseBlock({});
    } catch (Error& error) {
      error.line = tokens_.Peek().line;
      throw;
    }
  }

 private:
  // Stops at the name of one of the `closing` tags, or at the end if there are none.
  Block ParseBlock(std::initializer_list<std::string_view> closing) {
    const Nesting nesting(depth_, kMaxBlockDepth);
    Block block;
    while (!tokens_.At(Token::Kind::kEnd)) {
      const int line = tokens_.Peek().line;
      if (tokens_.At(Token::Kind::kText)) {
        block.push_back({Statement::Output{{Expression::Literal{tokens_.Next().text}}}, line});
      } else if (tokens_.Accept("{{")) {
        block.push_back({Statement::Output{expressions_.Tuple()}, line});
        tokens_.Expect("}}");
      } else {
        tokens_.Expect("{%");
        if (std::ranges::any_of(closing, [&](auto name) { return tokens_.At(name); })) return block;
        block.push_back({ParseTag(), line});
        tokens_.Expect("%}");
      }
    }
    if (!std::empty(closing)) tokens_.Reject(std::rbegin(closing)[0]);
    return block;
  }

  // Ends the current tag, and parses what follows it.
  Block ParseBody(std::initializer_list<std::string_view> closing) {
    tokens_.Accept(":");
    tokens_.Expect("%}");
    return ParseBlock(closing);
  }

  Block ParseLastBody(std::string_view closing) {
    Block body = ParseBody({closing});
    tokens_.Next();
    return body;
  }

  // An else, if there is one, and the `closing` tag.
  Block ParseOtherwise(std::string_view closing) {
    return tokens_.Next().text == "else" ? ParseLastBody(closing) : Block();
  }

  Statement::Form ParseTag() {
    const std::string& name = tokens_.ExpectName();
    if (name == "if") return ParseIf();
    if (name == "for") return ParseFor();
    if (name == "set") return ParseSet();
    if (name == "macro") return ParseMacro();
    if (name == "filter") return ParseCapture(expressions_.Filter(BlockOutput()), "endfilter");
    // This marks the assistant's text for training, and renders as its body.
    if (name == "generation") return ParseCapture(BlockOutput(), "endgeneration");
    if (name == "break" || name == "continue") {
      if (!in_loop_) Fail("'{}' is outside a loop", name);
      return Statement::Jump{name == "break"};
    }
    if (name.starts_with("end") || name.starts_with("el")) Fail("'{}' is out of place", name);
    Fail("the tag '{}' is not supported", name);
  }

  Statement::If ParseIf() {
    const bool deferred = std::exchange(expressions_.defers_unknown_names, true);
    Statement::If statement;
    do {
      statement.branches.push_back(
          {expressions_.Tuple(&ExpressionParser::Or), ParseBody({"elif", "else", "endif"})});
    } while (tokens_.Accept("elif"));
    statement.otherwise = ParseOtherwise("endif");
    expressions_.defers_unknown_names = deferred;
    return statement;
  }

  Statement::For ParseFor() {
    Statement::For statement{.target = expressions_.Tuple(&ExpressionParser::Target)};
    tokens_.Expect("in");
    statement.iterable = expressions_.Tuple(&ExpressionParser::Or);
    if (tokens_.Accept("if")) {
      statement.condition = std::make_unique<Expression>(expressions_.Conditional());
    }
    if (tokens_.At("recursive")) Fail("recursive loops are not supported");
    const bool was_in_loop = std::exchange(in_loop_, true);
    statement.body = ParseBody({"else", "endfor"});
    in_loop_ = was_in_loop;
    statement.otherwise = ParseOtherwise("endfor");
    return statement;
  }

  Statement::Form ParseSet() {
    Expression target = expressions_.Tuple(&ExpressionParser::Target);
    if (tokens_.Accept("=")) return Statement::Set{std::move(target), expressions_.Tuple()};
    Statement::Capture capture = ParseCapture(BlockOutput(), "endset");
    capture.target = std::make_unique<Expression>(std::move(target));
    return capture;
  }

  static Expression BlockOutput() { return {Expression::Variable{kBlockOutput}}; }

  Statement::Capture ParseCapture(Expression value, std::string_view closing) {
    while (tokens_.Accept("|")) value = expressions_.Filter(std::move(value));
    return {.value = std::move(value), .body = ParseLastBody(closing)};
  }

  Statement::Macro ParseMacro() {
    Statement::Macro macro{.name = tokens_.ExpectName()};
    tokens_.Expect("(");
    tokens_.ParseList(")", [&] {
      macro.inputs.push_back({tokens_.ExpectName()});
      if (!tokens_.Accept("=")) return;
      macro.inputs.back().fallback = std::make_unique<Expression>(expressions_.Conditional());
    });
    const bool was_in_loop = std::exchange(in_loop_, false);
    macro.body = ParseLastBody("endmacro");
    in_loop_ = was_in_loop;
    return macro;
  }

  TokenStream tokens_;
  ExpressionParser expressions_;
  int depth_ = 0;
  bool in_loop_ = false;
};

}  // namespace

Block Parse(std::string_view source) { return Parser(source).ParseTemplate(); }

}  // namespace conclave::text::jinja
