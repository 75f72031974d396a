// The functions that every template can call.
#include <array>
#include <ctime>

#include "base/unicode.h"
#include "text/jinja/access.h"
#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"

namespace conclave::text::jinja {
namespace {

// The limit of Jinja's sandbox.
constexpr size_t kMaxRange = 100'000;

Value Range(const Arguments& arguments) {
  auto [start, stop, step] = arguments.Bind({"start", {"stop", Value::None()}, {"step", 1}});
  if (stop.is(Type::kNone)) stop = std::exchange(start, 0);
  const Integer stride = step.integer();
  if (stride == 0) Fail("a range's step cannot be zero");
  Items numbers;
  for (Integer number = start.integer();
       stride > 0 ? number < stop.integer() : number > stop.integer(); number += stride) {
    if (numbers.size() == kMaxRange) Fail("a range has more than {} items", kMaxRange);
    numbers.emplace_back(number);
  }
  return Value::List(std::move(numbers));
}

// dict(mapping or pairs, name=value, ...)
Value Dict(const Arguments& arguments) {
  Entries entries;
  if (arguments.positional.size() > 1) Fail("expected at most one dict or list of pairs");
  for (const Value& source : arguments.positional) {
    const Value pairs = source.is(Type::kDict) ? Value::List(Pairs(source)) : Iterate(source);
    for (const Value& pair : pairs.items()) {
      if (pair.items().size() != 2) Fail("expected pairs of a key and a value");
      SetEntry(entries, pair.items()[0], pair.items()[1]);
    }
  }
  for (const auto& [name, value] : arguments.named) SetEntry(entries, name, value);
  return Value::Dict(std::move(entries));
}

Value Namespace(const Arguments& arguments) {
  const Value initial = Dict(arguments);
  Value object = Value::Namespace();
  for (const auto& [name, value] : initial.entries()) object.SetAttribute(name.string(), value);
  return object;
}

Value RaiseException(const Arguments& arguments) {
  throw Error{.message = ToText(arguments.Bind({"message"})[0]).string(),
              .raised_by_template = true};
}

Value StrftimeNow(const Arguments& arguments) {
  const auto [format] = arguments.Bind({"format"});
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  localtime_r(&now, &local);
  std::array<char, 1024> buffer;
  Budget::SpendOnScan(buffer.size() + format.string().size());
  const std::string_view text(
      buffer.data(), std::strftime(buffer.data(), buffer.size(), format.string().c_str(), &local));
  return text.substr(0, ValidUtf8PrefixSize(text));
}

}  // namespace

Value FindGlobal(const Value& name) {
  const std::string_view key = name.string();
  if (key == "dict") return Value::Function(Dict);
  if (key == "namespace") return Value::Function(Namespace);
  if (key == "raise_exception") return Value::Function(RaiseException);
  if (key == "range") return Value::Function(Range);
  if (key == "strftime_now") return Value::Function(StrftimeNow);
  return Value::Undefined(name);
}

}  // namespace conclave::text::jinja
