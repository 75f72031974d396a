#include "text/jinja/renderer.h"

#include "text/jinja/access.h"
#include "text/jinja/evaluator.h"
#include "text/jinja/loop.h"
#include "text/jinja/printing.h"

namespace conclave::text::jinja {
namespace {

enum class Flow : uint8_t { kNext, kBreak, kContinue };

Flow Run(const Block& block, Scope& scope, StringBuilder& out);

// An input that is neither given nor has a fallback is undefined. A fallback sees earlier inputs.
void BindInputs(const Statement::Macro& macro, const Arguments& arguments, Scope& scope) {
  std::vector<Parameter> parameters;
  for (const auto& input : macro.inputs) parameters.emplace_back(input.name, Value());
  Items values(parameters.size());
  arguments.BindInto(parameters, values);
  for (size_t index = 0; index < values.size(); ++index) {
    const auto& [name, fallback] = macro.inputs[index];
    if (index >= arguments.positional.size() && arguments.FindNamed(name) == nullptr) {
      values[index] = fallback ? Evaluate(*fallback, scope) : Value::Undefined(name);
    }
    scope.Set(name, values[index]);
  }
}

// `home` is where the macro was defined. It holds the macro, so the macro must not hold it.
Value CallMacro(const Statement::Macro& macro, const std::weak_ptr<Scope>& home,
                const Arguments& arguments) {
  const std::shared_ptr<Scope> parent = home.lock();
  if (!parent) Fail("the macro '{}' is called after the block that defines it", macro.name);
  const auto scope = Scope::Inside(parent.get());
  BindInputs(macro, arguments, *scope);
  StringBuilder text;
  Run(macro.body, *scope, text);
  return text.Finish();
}

// Runs one statement, by its form.
class Execution {
 public:
  Execution(Scope& scope, StringBuilder& out) : scope_(scope), out_(out) {}

  Flow operator()(const Statement::Output& output) const {
    Print(Evaluate(output.value, scope_), out_);
    return Flow::kNext;
  }

  Flow operator()(const Statement::If& choice) const {
    for (const auto& [condition, body] : choice.branches) {
      if (Evaluate(condition, scope_).IsTrue()) return Run(body, scope_, out_);
    }
    return Run(choice.otherwise, scope_, out_);
  }

  Flow operator()(const Statement::For& statement) const {
    const Value list = Iterate(Evaluate(statement.iterable, scope_));
    const auto loop = std::make_shared<Loop>(list, ConditionOf(statement));
    const Value loop_variable = Value::OfLoop(loop, list);
    const auto scope = Scope::Inside(&scope_);
    // Jinja runs `else` unless some turn reached the end of the body.
    bool finished_a_turn = false;
    for (Flow flow = Flow::kNext; flow != Flow::kBreak && loop->Advance(); scope->Clear()) {
      scope->Set("loop", loop_variable);
      Assign(statement.target, loop->current(), *scope);
      flow = Run(statement.body, *scope, out_);
      finished_a_turn |= flow == Flow::kNext;
    }
    loop->Finish();
    return finished_a_turn ? Flow::kNext : Run(statement.otherwise, *scope, out_);
  }

  Flow operator()(const Statement::Jump& jump) const {
    return jump.is_break ? Flow::kBreak : Flow::kContinue;
  }

  Flow operator()(const Statement::Set& set) const {
    Assign(set.target, Evaluate(set.value, scope_), scope_);
    return Flow::kNext;
  }

  Flow operator()(const Statement::Capture& capture) const {
    const auto scope = Scope::Inside(&scope_);
    StringBuilder text;
    if (const Flow flow = Run(capture.body, *scope, text); flow != Flow::kNext) return flow;
    scope->Set(kBlockOutput, text.Finish());
    const Value value = Evaluate(capture.value, *scope);
    if (capture.target) {
      Assign(*capture.target, value, scope_);
    } else {
      Print(value, out_);
    }
    return Flow::kNext;
  }

  Flow operator()(const Statement::Macro& macro) const {
    const auto call = [&macro, home = scope_.weak_from_this()](const Arguments& arguments) {
      return CallMacro(macro, home, arguments);
    };
    scope_.Set(macro.name, Value::Function(call));
    return Flow::kNext;
  }

 private:
  Loop::Condition ConditionOf(const Statement::For& statement) const {
    if (!statement.condition) return nullptr;
    return [&statement, parent = &scope_](const Value& item) {
      const auto scope = Scope::Inside(parent);
      Assign(statement.target, item, *scope);
      return Evaluate(*statement.condition, *scope).IsTrue();
    };
  }

  Scope& scope_;
  StringBuilder& out_;
};

Flow Run(const Block& block, Scope& scope, StringBuilder& out) {
  const Nesting nesting = Descend();
  for (const Statement& statement : block) {
    try {
      const Flow flow = std::visit(Execution(scope, out), statement.form);
      if (flow != Flow::kNext) return flow;
    } catch (Error& error) {
      if (error.line == 0) error.line = statement.line;
      throw;
    }
  }
  return Flow::kNext;
}

}  // namespace

std::string Render(const Block& program, const Value& variables) {
  const auto scope = Scope::Inside(nullptr);
  for (const auto& [name, value] : variables.entries()) scope->Set(name.string(), value);
  StringBuilder out;
  Run(program, *scope, out);
  return out.Finish();
}

}  // namespace conclave::text::jinja
