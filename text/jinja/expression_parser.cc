#include "text/jinja/expression_parser.h"

#include <algorithm>
#include <charconv>

namespace conclave::text::jinja {
namespace {

using Kind = Token::Kind;

// A bracket costs a stack frame for every rule. A chain such as a + b + c costs none while it is
// parsed, but makes the tree taller.
constexpr int kMaxDepth = 200;
constexpr int kMaxHeight = 500;

Expression NodeOf(Expression::Form form, std::vector<Expression> operands) {
  int height = 0;
  for (const Expression& operand : operands) height = std::max(height, operand.height);
  if (height >= kMaxHeight) Fail("an expression chains more than {} operations", kMaxHeight);
  return {std::move(form), std::move(operands), height + 1};
}

template <typename... Operands>
Expression Node(Expression::Form form, Operands... operands) {
  std::vector<Expression> list;
  (list.push_back(std::move(operands)), ...);
  return NodeOf(std::move(form), std::move(list));
}

Expression Constant(Value value) { return Node(Expression::Literal{std::move(value)}); }

template <typename Number>
Number ParseNumber(std::string_view text) {
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  if (error != std::errc() || end != text.end()) Fail("the number {} cannot be represented", text);
  return number;
}

Expression NameOrKeyword(const std::string& name) {
  if (name == "true" || name == "True") return Constant(true);
  if (name == "false" || name == "False") return Constant(false);
  if (name == "none" || name == "None") return Constant(Value::None());
  return Node(Expression::Variable{name});
}

// Multiplying gives -0.0 its sign, but would also repeat a string.
Value ApplySign(const Value& sign, const Value& number) {
  if (!number.is_number()) number.Reject("a number");
  return Multiply(sign, number);
}

}  // namespace

Expression ExpressionParser::Tuple(Rule element) {
  Expression first = (this->*element)();
  if (!tokens_.At(",")) return first;
  std::vector<Expression> items;
  items.push_back(std::move(first));
  while (tokens_.Accept(",") && !tokens_.At(")") && !tokens_.At("}}") && !tokens_.At("%}")) {
    items.push_back((this->*element)());
  }
  return NodeOf(Expression::Sequence{Type::kTuple}, std::move(items));
}

Expression ExpressionParser::Target() {
  const Nesting nesting(depth_, kMaxDepth);
  if (tokens_.Accept("(")) {
    Expression targets = Tuple(&ExpressionParser::Target);
    tokens_.Expect(")");
    return targets;
  }
  Expression variable = NameOrKeyword(tokens_.ExpectName());
  if (!std::holds_alternative<Expression::Variable>(variable.form)) Fail("cannot set a constant");
  if (!tokens_.Accept(".")) return variable;
  return Node(Expression::Attribute{tokens_.ExpectName()}, std::move(variable));
}

Expression ExpressionParser::Conditional() {
  const Nesting nesting(depth_, kMaxDepth);
  Expression value = Or();
  while (tokens_.Accept("if")) {
    Expression condition = Or();
    Expression otherwise = tokens_.Accept("else") ? Conditional() : Constant({});
    value = Node(Expression::Conditional{}, std::move(condition), std::move(value),
                 std::move(otherwise));
  }
  return value;
}

Expression ExpressionParser::Or() {
  Expression left = And();
  while (tokens_.Accept("or")) left = Node(Expression::Logical{true}, std::move(left), And());
  return left;
}

Expression ExpressionParser::And() {
  Expression left = Not();
  while (tokens_.Accept("and")) left = Node(Expression::Logical{false}, std::move(left), Not());
  return left;
}

Expression ExpressionParser::Not() {
  const Nesting nesting(depth_, kMaxDepth);
  return tokens_.Accept("not") ? Node(Expression::Not{}, Not()) : Comparison();
}

Expression ExpressionParser::Comparison() {
  std::vector<Expression> operands;
  std::vector<Relation> relations;
  while (true) {
    operands.push_back(Sum());
    const bool negated = tokens_.At("not") && tokens_.At("in", 1);
    if (negated) tokens_.Next();
    const Relation relation = FindRelation(negated ? "not in" : tokens_.Peek().text);
    if (relation == nullptr || !tokens_.Accept(tokens_.Peek().text)) break;
    relations.push_back(relation);
  }
  if (relations.empty()) return std::move(operands[0]);
  return NodeOf(Expression::Comparison{std::move(relations)}, std::move(operands));
}

Expression ExpressionParser::LeftAssociative(Rule operand, Operators operators) {
  Expression left = (this->*operand)();
  while (true) {
    const auto* found = std::ranges::find_if(
        operators, [&](const auto& candidate) { return tokens_.At(candidate.first); });
    if (found == operators.end()) return left;
    tokens_.Next();
    left = Node(Expression::Binary{found->second}, std::move(left), (this->*operand)());
  }
}

Expression ExpressionParser::Sum() {
  return LeftAssociative(&ExpressionParser::Concatenation, {{"+", Add}, {"-", Subtract}});
}

Expression ExpressionParser::Concatenation() {
  return LeftAssociative(&ExpressionParser::Product, {{"~", Concatenate}});
}

Expression ExpressionParser::Product() {
  return LeftAssociative(&ExpressionParser::Exponentiation,
                         {{"*", Multiply}, {"/", Divide}, {"//", FloorDivide}, {"%", Modulo}});
}

Expression ExpressionParser::Exponentiation() {
  return LeftAssociative(&ExpressionParser::Filtered, {{"**", Power}});
}

Expression ExpressionParser::Filtered() {
  Expression value = Signed();
  while (true) {
    if (tokens_.Accept("|")) {
      value = Filter(std::move(value));
    } else if (tokens_.Accept("is")) {
      value = Test(std::move(value));
    } else {
      return value;
    }
  }
}

Expression ExpressionParser::Signed() {
  const Nesting nesting(depth_, kMaxDepth);
  if (!tokens_.At("-") && !tokens_.At("+")) return Postfix(Primary());
  const int sign = tokens_.Next().text == "-" ? -1 : 1;
  return Node(Expression::Binary{ApplySign}, Constant(sign), Signed());
}

Expression ExpressionParser::Primary() {
  if (tokens_.At(Kind::kName)) return NameOrKeyword(tokens_.Next().text);
  if (tokens_.At(Kind::kNumber)) {
    const std::string& text = tokens_.Next().text;
    if (text.find_first_of(".eE") != std::string::npos) return Constant(ParseNumber<double>(text));
    return Constant(Integer{ParseNumber<uint64_t>(text)});
  }
  if (!tokens_.At(Kind::kString)) return Bracketed();
  std::string text;
  while (tokens_.At(Kind::kString)) text += tokens_.Next().text;
  return Constant(std::move(text));
}

Expression ExpressionParser::Bracketed() {
  std::vector<Expression> operands;
  if (tokens_.Accept("[")) {
    tokens_.ParseList("]", [&] { operands.push_back(Conditional()); });
    return NodeOf(Expression::Sequence{Type::kList}, std::move(operands));
  }
  if (tokens_.Accept("{")) {
    tokens_.ParseList("}", [&] {
      operands.push_back(Conditional());
      tokens_.Expect(":");
      operands.push_back(Conditional());
    });
    return NodeOf(Expression::Dict{}, std::move(operands));
  }
  if (!tokens_.Accept("(")) tokens_.Reject("an expression");
  Expression inner = tokens_.At(")") ? Node(Expression::Sequence{Type::kTuple}) : Tuple();
  tokens_.Expect(")");
  return inner;
}

Expression ExpressionParser::Postfix(Expression object) {
  while (true) {
    if (tokens_.Accept(".")) {
      object = tokens_.At(Kind::kNumber)
                   ? Node(Expression::Item{}, std::move(object), Primary())
                   : Node(Expression::Attribute{tokens_.ExpectName()}, std::move(object));
    } else if (tokens_.Accept("[")) {
      object = Subscript(std::move(object));
      tokens_.Expect("]");
    } else if (tokens_.At("(")) {
      object = Call(std::move(object));
    } else {
      return object;
    }
  }
}

Expression ExpressionParser::Subscript(Expression object) {
  const auto bound = [&] {
    return tokens_.At(":") || tokens_.At("]") ? Constant(Value::None()) : Conditional();
  };
  Expression start = bound();
  if (!tokens_.Accept(":")) return Node(Expression::Item{}, std::move(object), std::move(start));
  Expression stop = bound();
  tokens_.Accept(":");
  return Node(Expression::Slice{}, std::move(object), std::move(start), std::move(stop), bound());
}

// The brackets may be absent, as they can be after a filter's name.
Expression ExpressionParser::Call(Expression function) {
  std::vector<Expression> operands;
  operands.push_back(std::move(function));
  std::vector<std::string> names;
  const auto parse_argument = [&] {
    if (tokens_.At("*")) Fail("unpacking a list of arguments is not supported");
    if (!names.empty() && names.back().empty()) Fail("expected no argument after `**`");
    if (tokens_.Accept("**")) {
      names.emplace_back();
    } else if (tokens_.At("=", 1) || !names.empty()) {
      names.push_back(tokens_.ExpectName());
      tokens_.Expect("=");
    }
    operands.push_back(Conditional());
  };
  if (tokens_.Accept("(")) tokens_.ParseList(")", parse_argument);
  return NodeOf(Expression::Call{std::move(names)}, std::move(operands));
}

Expression ExpressionParser::Apply(std::string_view kind, const std::string& name, Builtin function,
                                   Expression call) const {
  if (function == nullptr && !defers_unknown_names)
    Fail("the {} '{}' is not supported", kind, name);
  call.form = Expression::Apply{std::get<Expression::Call>(call.form), name, function};
  return call;
}

Expression ExpressionParser::Filter(Expression subject) {
  const std::string& name = tokens_.ExpectName();
  return Apply("filter", name, FindFilter(name), Call(std::move(subject)));
}

Expression ExpressionParser::Test(Expression subject) {
  const bool negated = tokens_.Accept("not");
  const std::string& name = tokens_.ExpectName();
  // One argument can follow without brackets: `is divisibleby 3`.
  const bool bare_argument = tokens_.At(Kind::kSymbol)
                                 ? tokens_.At("[") || tokens_.At("{")
                                 : !tokens_.At("else") && !tokens_.At("or") && !tokens_.At("and");
  Expression call = bare_argument ? Node(Expression::Call{}, std::move(subject), Postfix(Primary()))
                                  : Call(std::move(subject));
  Expression test = Apply("test", name, FindTest(name), std::move(call));
  if (negated) return Node(Expression::Not{}, std::move(test));
  return test;
}

}  // namespace conclave::text::jinja
