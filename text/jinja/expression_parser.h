#pragma once

#include <initializer_list>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/syntax.h"
#include "text/jinja/token_stream.h"

namespace conclave::text::jinja {

// Recursive descent, with Jinja's precedence. The rules are listed from the loosest binding.
class ExpressionParser {
 public:
  using Rule = Expression (ExpressionParser::*)();

  explicit ExpressionParser(TokenStream& tokens) : tokens_(tokens) {}

  // One `element`, or a tuple of them if there is a comma.
  Expression Tuple(Rule element = &ExpressionParser::Conditional);
  Expression Conditional();
  Expression Or();
  // What can be assigned to.
  Expression Target();
  // Parses `name(arguments)` and applies it to `subject`.
  Expression Filter(Expression subject);

  // Inside an `if`, an unknown filter or test is an error only when it is reached.
  bool defers_unknown_names = false;

 private:
  using Operators = std::initializer_list<std::pair<std::string_view, BinaryOperator>>;

  Expression And();
  Expression Not();
  Expression Comparison();
  Expression Sum();
  Expression Concatenation();
  Expression Product();
  Expression Exponentiation();
  Expression Filtered();
  Expression Signed();
  Expression Primary();

  Expression LeftAssociative(Rule operand, Operators operators);
  Expression Postfix(Expression object);
  Expression Subscript(Expression object);
  Expression Test(Expression subject);
  Expression Call(Expression function);
  Expression Apply(std::string_view kind, const std::string& name, Builtin function,
                   Expression call) const;
  Expression Bracketed();

  TokenStream& tokens_;
  int depth_ = 0;
};

}  // namespace conclave::text::jinja
