#pragma once

#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

// The variables of the template, a macro call, a captured block or one turn of a loop.
class Scope : public std::enable_shared_from_this<Scope> {
 public:
  // `parent` may be null, and must outlive this scope.
  static std::shared_ptr<Scope> Inside(const Scope* parent) {
    auto scope = std::make_shared<Scope>();
    scope->parent_ = parent;
    return scope;
  }

  // Looks outwards from here. Null if no scope has it.
  const Value* Find(std::string_view name) const {
    for (const Scope* scope = this; scope != nullptr; scope = scope->parent_) {
      const size_t index = scope->IndexOf(name);
      if (index < scope->variables_.size()) return &scope->variables_[index].second;
    }
    return nullptr;
  }

  // `name` must outlive this scope.
  void Set(std::string_view name, Value value) {
    const size_t index = IndexOf(name);
    if (index == variables_.size()) variables_.emplace_back(name, Value());
    variables_[index].second = std::move(value);
  }

  void Clear() { variables_.clear(); }

 private:
  size_t IndexOf(std::string_view name) const {
    size_t index = 0;
    while (index < variables_.size() && variables_[index].first != name) ++index;
    Budget::Spend(index / 8);
    return index;
  }

  const Scope* parent_ = nullptr;
  std::vector<std::pair<std::string_view, Value>> variables_;
};

}  // namespace conclave::text::jinja
