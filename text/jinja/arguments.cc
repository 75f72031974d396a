#include "text/jinja/arguments.h"

#include <algorithm>

#include "text/jinja/error.h"

namespace conclave::text::jinja {

void Arguments::BindInto(std::span<const Parameter> parameters, std::span<Value> values) const {
  if (positional.size() > parameters.size()) {
    Fail("expected at most {} arguments, found {}", parameters.size(), positional.size());
  }
  Budget::Spend(parameters.size() * (named.size() + 1));
  const auto unfilled = parameters.subspan(positional.size());
  for (const auto& [name, value] : named) {
    if (std::ranges::find(unfilled, name, &Parameter::name) == unfilled.end()) {
      Fail("unexpected argument '{}'", name);
    }
  }
  std::ranges::copy(positional, values.begin());
  for (size_t index = positional.size(); index < parameters.size(); ++index) {
    const Parameter& parameter = parameters[index];
    const Value* given = FindNamed(parameter.name);
    if (given == nullptr && !parameter.fallback) Fail("missing argument '{}'", parameter.name);
    values[index] = given != nullptr ? *given : *parameter.fallback;
  }
}

const Value* Arguments::FindNamed(std::string_view name) const {
  Budget::Spend(named.size());
  for (const auto& argument : named) {
    if (argument.first == name) return &argument.second;
  }
  return nullptr;
}

Arguments Arguments::Skip(size_t count) const {
  if (positional.size() < count) {
    Fail("expected at least {} arguments, found {}", count, positional.size());
  }
  return {{positional.begin() + static_cast<ptrdiff_t>(count), positional.end()}, named};
}

}  // namespace conclave::text::jinja
