#pragma once

#include <array>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "text/jinja/value.h"

namespace conclave::text::jinja {

struct Parameter {
  Parameter(const char* required) : name(required) {}
  Parameter(std::string_view optional, Value value) : name(optional), fallback(std::move(value)) {}

  std::string_view name;
  std::optional<Value> fallback;
};

// The arguments of one call.
struct Arguments {
  // Matches them to parameters as Python does:
  //   const auto [separator, limit] = arguments.Bind({"sep", {"maxsplit", -1}});
  template <size_t kCount>
  std::array<Value, kCount> Bind(const Parameter (&parameters)[kCount]) const {
    std::array<Value, kCount> values;
    BindInto(parameters, values);
    return values;
  }
  void BindInto(std::span<const Parameter> parameters, std::span<Value> values) const;
  void ExpectNone() const { BindInto({}, {}); }

  // Null if there is none.
  const Value* FindNamed(std::string_view name) const;
  // What is left after the first `count` positional arguments, which must exist.
  Arguments Skip(size_t count) const;

  Items positional;
  std::vector<std::pair<std::string_view, Value>> named;
  Value unpacked;  // the dict after `**`, which owns some of those names
};

}  // namespace conclave::text::jinja
