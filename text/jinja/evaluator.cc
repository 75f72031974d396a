#include "text/jinja/evaluator.h"

#include "text/jinja/access.h"

namespace conclave::text::jinja {
namespace {

constexpr int kMaxRuntimeDepth = 1000;

void Unpack(const Value& dict, Arguments& arguments) {
  if (!dict.is(Type::kDict)) dict.Reject("a dict");
  arguments.unpacked = dict;
  for (const auto& [key, value] : dict.entries()) {
    Budget::Spend(1 + arguments.named.size());
    const std::string& name = key.string();
    if (arguments.FindNamed(name) != nullptr) Fail("the argument '{}' is given twice", name);
    arguments.named.emplace_back(name, value);
  }
}

// Evaluates one node, by its form.
class Evaluation {
 public:
  Evaluation(const std::vector<Expression>& operands, const Scope& scope)
      : operands_(operands), scope_(scope) {}

  Value operator()(const Expression::Literal& literal) const { return literal.value; }

  Value operator()(const Expression::Variable& variable) const {
    const Value* value = scope_.Find(variable.name.string());
    return value != nullptr ? *value : FindGlobal(variable.name);
  }

  Value operator()(const Expression::Sequence& sequence) const {
    return Value::List(Operands(0, operands_.size()), sequence.type);
  }

  Value operator()(const Expression::Dict& /*form*/) const {
    Entries entries;
    for (size_t index = 0; index < operands_.size(); index += 2) {
      const Value key = Operand(index);
      SetEntry(entries, key, Operand(index + 1));
    }
    return Value::Dict(std::move(entries));
  }

  Value operator()(const Expression::Attribute& attribute) const {
    return GetAttribute(Operand(0), attribute.name);
  }

  Value operator()(const Expression::Item& /*form*/) const {
    return (*this)(Expression::Binary{GetItem});
  }

  Value operator()(const Expression::Slice& /*form*/) const {
    const Items values = Operands(0, 4);
    return GetSlice(values[0], values[1], values[2], values[3]);
  }

  Value operator()(const Expression::Call& call) const {
    const Value function = Operand(0);
    return function.Call(ArgumentsOf(call));
  }

  Value operator()(const Expression::Apply& apply) const {
    if (apply.function == nullptr) Fail("the filter or test '{}' is not supported", apply.name);
    const Value subject = Operand(0);
    return apply.function(subject, ArgumentsOf(apply));
  }

  Value operator()(const Expression::Not& /*form*/) const { return !Operand(0).IsTrue(); }

  Value operator()(const Expression::Binary& binary) const {
    const Value left = Operand(0);
    return binary.function(left, Operand(1));
  }

  Value operator()(const Expression::Logical& logical) const {
    Value left = Operand(0);
    return left.IsTrue() == logical.is_or ? std::move(left) : Operand(1);
  }

  Value operator()(const Expression::Comparison& comparison) const {
    Value left = Operand(0);
    for (size_t index = 0; index < comparison.relations.size(); ++index) {
      Value right = Operand(index + 1);
      if (!comparison.relations[index](left, right)) return false;
      left = std::move(right);
    }
    return true;
  }

  Value operator()(const Expression::Conditional& /*form*/) const {
    return Operand(Operand(0).IsTrue() ? 1 : 2);
  }

 private:
  Value Operand(size_t index) const { return Evaluate(operands_[index], scope_); }

  Items Operands(size_t first, size_t end) const {
    // A macro that recurses from its last operand holds the earlier ones at every level.
    const Reservation reservation((end - first) * sizeof(Value));
    Items values;
    values.reserve(end - first);
    for (size_t index = first; index < end; ++index) values.push_back(Operand(index));
    return values;
  }

  Arguments ArgumentsOf(const Expression::Call& call) const {
    size_t next = operands_.size() - call.argument_names.size();
    Arguments arguments{Operands(1, next)};
    for (const std::string& name : call.argument_names) {
      if (name.empty()) {
        Unpack(Operand(next++), arguments);
      } else {
        arguments.named.emplace_back(name, Operand(next++));
      }
    }
    return arguments;
  }

  const std::vector<Expression>& operands_;
  const Scope& scope_;
};

}  // namespace

Nesting Descend() {
  thread_local int depth = 0;
  Budget::Spend(1);
  return {depth, kMaxRuntimeDepth};
}

Value Evaluate(const Expression& expression, const Scope& scope) {
  const Nesting nesting = Descend();
  return std::visit(Evaluation(expression.operands, scope), expression.form);
}

void Assign(const Expression& target, const Value& value, Scope& scope) {
  Budget::Spend(1);
  if (const auto* variable = std::get_if<Expression::Variable>(&target.form)) {
    return scope.Set(variable->name.string(), value);
  }
  if (const auto* attribute = std::get_if<Expression::Attribute>(&target.form)) {
    return Evaluate(target.operands[0], scope).SetAttribute(attribute->name, value);
  }
  const Value parts = Iterate(value);
  if (parts.items().size() != target.operands.size()) {
    Fail("expected {} values to unpack, found {}", target.operands.size(), parts.items().size());
  }
  for (size_t index = 0; index < target.operands.size(); ++index) {
    Assign(target.operands[index], parts.items()[index], scope);
  }
}

}  // namespace conclave::text::jinja
