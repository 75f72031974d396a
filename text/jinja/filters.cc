// The filters of text and numbers.
#include <charconv>
#include <cmath>
#include <optional>

#include "text/jinja/builtins.h"
#include "text/jinja/error.h"
#include "text/jinja/formatting.h"
#include "text/jinja/operators.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

// Several filters are the string method of the same name, applied to the subject's text.
Value CallOnText(std::string_view method, const Value& subject, const Arguments& arguments) {
  const Value text = FindMethod(Type::kString, method)(ToText(subject), arguments);
  return subject.is_markup() ? Value::Markup(text.string()) : text;
}

Value CapitalizeFilter(const Value& text) { return CallOnText("capitalize", text, {}); }
Value LowerFilter(const Value& text) { return CallOnText("lower", text, {}); }
Value UpperFilter(const Value& text) { return CallOnText("upper", text, {}); }

Value Trim(const Value& text, const Arguments& arguments) {
  return CallOnText("strip", text, arguments);
}

// Unlike str.title, this does not start a word after a digit or an apostrophe.
Value Title(const Value& text) {
  return Capitalize(ToText(text).string(), [](char32_t character) {
    return IsSpace(character) || std::u32string_view(U"-({[<").find(character) != std::string::npos;
  });
}

Value ReplaceFilter(const Value& text, const Arguments& arguments) {
  const auto [old, replacement, limit] = arguments.Bind({"old", "new", {"count", Value::None()}});
  return Replace(ToText(text).string(), ToText(old).string(), ToText(replacement).string(),
                 limit.is(Type::kNone) ? -1 : limit.clamped_integer());
}

// An indentation is given as a string or as a number of spaces.
Value Indentation(const Value& width) {
  return width.is(Type::kString) ? width : Multiply(" ", width);
}

Value Indent(const Value& text, const Arguments& arguments) {
  const auto [width, first, blank] =
      arguments.Bind({{"width", 4}, {"first", false}, {"blank", false}});
  const Value indentation = Indentation(width);
  const Items lines = SplitLines(text.string() + "\n", /*keep_ends=*/false);
  StringBuilder indented;
  for (size_t index = 0; index < lines.size(); ++index) {
    if (index > 0) indented << "\n";
    if (index == 0 ? first.IsTrue() : blank.IsTrue() || lines[index].IsTrue()) {
      indented << indentation.string();
    }
    indented << lines[index].string();
  }
  return indented.Finish();
}

Value Format(const Value& format, const Arguments& arguments) {
  Entries named;
  for (const auto& [name, value] : arguments.named) SetEntry(named, name, value);
  return FormatWithPercent(
      ToText(format).string(),
      named.empty() ? Value::List(arguments.positional, Type::kTuple) : Value::Dict(named));
}

Value Safe(const Value& text) { return Value::Markup(ToText(text).string()); }

// transformers replaces Jinja's filter, which escapes HTML, with json.dumps.
Value ToJsonFilter(const Value& value, const Arguments& arguments) {
  const auto [ensure_ascii, indent, separators, sort_keys] =
      arguments.Bind({{"ensure_ascii", false},
                      {"indent", Value::None()},
                      {"separators", Value::None()},
                      {"sort_keys", false}});
  JsonStyle style{.ensure_ascii = ensure_ascii.IsTrue(), .sort_keys = sort_keys.IsTrue()};
  if (!indent.is(Type::kNone)) {
    style.indent = Indentation(indent).string();
    style.item_separator = ",";
  }
  if (!separators.is(Type::kNone)) {
    if (separators.items().size() != 2) Fail("expected two separators");
    style.item_separator = separators.items()[0].string();
    style.key_separator = separators.items()[1].string();
    Budget::SpendOnCopy(style.item_separator.size() + style.key_separator.size());
  }
  if (style.indent) Budget::SpendOnCopy(style.indent->size());
  return ToJson(value, style);
}

Value Default(const Value& value, const Arguments& arguments) {
  const auto [fallback, if_false] = arguments.Bind({{"default_value", ""}, {"boolean", false}});
  return value.is(Type::kUndefined) || (if_false.IsTrue() && !value.IsTrue()) ? fallback : value;
}

// `options` are those of from_chars.
template <typename Number>
std::optional<Number> ParseNumber(const Value& value, auto... options) {
  if (!value.is(Type::kString)) return std::nullopt;
  std::string_view text = Strip(value.string(), Value::None(), Sides::kBoth);
  Budget::SpendOnScan(text.size());
  if (text.starts_with('+')) text.remove_prefix(1);
  Number number{};
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number, options...);
  return error == std::errc() && end == text.end() ? std::optional(number) : std::nullopt;
}

std::optional<double> AsFloat(const Value& value) {
  value.RequireDefined();
  return value.is_number() ? value.number() : ParseNumber<double>(value);
}

Value Float(const Value& value, const Arguments& arguments) {
  const auto [fallback] = arguments.Bind({{"default", 0.0}});
  const std::optional<double> number = AsFloat(value);
  return number ? *number : fallback;
}

Value Int(const Value& value, const Arguments& arguments) {
  const auto [fallback, base] = arguments.Bind({{"default", 0}, {"base", 10}});
  if (value.is_integral()) return value.integer();
  if (base.integer() < 2 || base.integer() > 36) Fail("expected a base from 2 to 36");
  if (const auto exact = ParseNumber<int64_t>(value, static_cast<int>(base.integer()))) {
    return Integer{*exact};
  }
  const std::optional<double> number = AsFloat(value);
  if (!number || !std::isfinite(*number)) return fallback;
  if (std::fabs(*number) > 0x1p120) Fail("an integer is too large");
  return static_cast<Integer>(*number);
}

Value Abs(const Value& value) {
  if (!value.is_integral()) return std::fabs(value.number());
  return value.integer() < 0 ? -value.integer() : value.integer();
}

Value Round(const Value& value, const Arguments& arguments) {
  const auto [precision, method] = arguments.Bind({{"precision", 0}, {"method", "common"}});
  if (precision.integer() < 0 || precision.integer() > 100)
    Fail("expected a precision from 0 to 100");
  const double scale = std::pow(10, precision.number());
  if (method.string() == "ceil") return std::ceil(value.number() * scale) / scale;
  if (method.string() == "floor") return std::floor(value.number() * scale) / scale;
  if (method.string() != "common") Fail("expected the method common, ceil or floor");
  if (value.is_integral()) return value.integer();
  // Going through decimal digits rounds the exact value, which multiplying by the scale would not.
  return Float(fmt::format("{:.{}f}", value.number(), precision.clamped_integer()), {});
}

constexpr NamedBuiltin kFilters[] = {
    {"abs", WithoutArguments<Abs>},
    {"capitalize", WithoutArguments<CapitalizeFilter>},
    {"d", Default},
    {"default", Default},
    {"e", WithoutArguments<EscapeHtml>},
    {"escape", WithoutArguments<EscapeHtml>},
    {"float", Float},
    {"format", Format},
    {"indent", Indent},
    {"int", Int},
    {"lower", WithoutArguments<LowerFilter>},
    {"replace", ReplaceFilter},
    {"round", Round},
    {"safe", WithoutArguments<Safe>},
    {"string", WithoutArguments<ToText>},
    {"title", WithoutArguments<Title>},
    {"tojson", ToJsonFilter},
    {"trim", Trim},
    {"upper", WithoutArguments<UpperFilter>},
};

}  // namespace

Builtin FindFilter(std::string_view name) {
  const Builtin filter = FindIn(kFilters, name);
  return filter != nullptr ? filter : FindSequenceFilter(name);
}

}  // namespace conclave::text::jinja
