#include "text/jinja/formatting.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <optional>

#include "base/unicode.h"
#include "text/jinja/access.h"
#include "text/jinja/error.h"
#include "text/jinja/printing.h"
#include "text/jinja/strings.h"

namespace conclave::text::jinja {
namespace {

bool Consume(std::string_view& text, char symbol) {
  if (!text.starts_with(symbol)) return false;
  text.remove_prefix(1);
  return true;
}

std::string_view ConsumeUntil(std::string_view& text, char closing) {
  const size_t end = text.find(closing);
  if (end == kAbsent) Fail("a format lacks its '{}'", closing);
  return std::exchange(text, text.substr(end + 1)).substr(0, end);
}

// Copies the text before the next of `symbols`, and says whether there is one.
bool CopyUntil(std::string_view& text, std::string_view symbols, StringBuilder& out) {
  const size_t end = std::min(text.find_first_of(symbols), text.size());
  Budget::SpendOnScan(end);
  out << std::exchange(text, text.substr(end)).substr(0, end);
  return !text.empty();
}

uint16_t ConsumeNumber(std::string_view& text) {
  uint16_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error == std::errc::result_out_of_range) Fail("a number in a format is too large");
  Budget::SpendOnScan(end - text.data());
  text.remove_prefix(end - text.data());
  return number;
}

std::string Convert(char conversion, const Value& value, std::optional<int> precision) {
  if (conversion == 's' || conversion == 'r') {
    StringBuilder out;
    (conversion == 's' ? Print : PrintRepresentation)(value, out);
    const std::string text = out.Finish();
    return precision ? text.substr(0, OffsetOf(text, *precision)) : text;
  }
  const int digits = precision.value_or(6);
  Budget::Spend(digits);
  if (conversion == 'e') return fmt::format("{:.{}e}", value.number(), digits);
  if (conversion == 'f') return fmt::format("{:.{}f}", value.number(), digits);
  if (conversion == 'g') return fmt::format("{:.{}g}", value.number(), digits);
  if (precision || std::string_view("dix").find(conversion) == kAbsent) {
    Fail("this form of the conversion %{} is not supported", conversion);
  }
  if (conversion == 'x') return fmt::format("{:x}", value.integer());
  if (value.is_integral()) return fmt::format("{}", value.integer());
  return fmt::format("{:.0f}", std::trunc(value.number()) + 0.0);
}

// Consumes what follows the % and its name.
void PrintField(std::string_view& format, const Value& value, StringBuilder& out) {
  const bool aligns_left = Consume(format, '-');
  const bool pads_with_zeros = Consume(format, '0');
  const int64_t width = ConsumeNumber(format);
  std::optional<int> precision;
  if (Consume(format, '.')) precision = ConsumeNumber(format);
  if (format.empty()) Fail("a format ends inside a conversion");
  const char conversion = format[0];
  format.remove_prefix(1);
  const std::string converted = Convert(conversion, value, precision);
  std::string_view text = converted;
  const int64_t padding = width - static_cast<int64_t>(CountCharacters(text));
  if (aligns_left) return (out << text).Repeat(" ", padding);
  const bool zeros = pads_with_zeros && conversion != 's' && conversion != 'r';
  if (zeros && Consume(text, '-')) out << "-";
  out.Repeat(zeros ? "0" : " ", padding);
  out << text;
}

const Value& ValueAt(const Items& values, size_t index) {
  if (index >= values.size()) Fail("a format has more fields than values");
  return values[index];
}

}  // namespace

std::string FormatWithPercent(std::string_view format, const Value& values) {
  const Value tuple = values.is(Type::kTuple) ? values : Value::List({values});
  size_t used = 0;
  StringBuilder out;
  while (CopyUntil(format, "%", out) && Consume(format, '%')) {
    if (Consume(format, '%')) {
      out << "%";
    } else if (Consume(format, '(')) {
      const Value value = GetItem(values, ConsumeUntil(format, ')'));
      value.RequireDefined();
      PrintField(format, value, out);
    } else {
      PrintField(format, ValueAt(tuple.items(), used++), out);
    }
  }
  if (used < tuple.items().size() && !values.is(Type::kDict)) {
    Fail("a format has fewer fields than values");
  }
  return out.Finish();
}

std::string FormatWithBraces(std::string_view format, const Arguments& arguments) {
  size_t used = 0;
  StringBuilder out;
  while (CopyUntil(format, "{}", out)) {
    if (format.starts_with("{{") || format.starts_with("}}")) {
      out << std::exchange(format, format.substr(2)).substr(0, 1);
      continue;
    }
    if (!Consume(format, '{')) Fail("a format has a single '}}'");
    const std::string_view field = ConsumeUntil(format, '}');
    std::string_view rest = field;
    const size_t index = field.empty() ? used++ : ConsumeNumber(rest);
    const Value* value =
        rest.empty() ? &ValueAt(arguments.positional, index) : arguments.FindNamed(field);
    if (value == nullptr) Fail("the format field {{{}}} is not an argument's name", field);
    Print(*value, out);
  }
  return out.Finish();
}

}  // namespace conclave::text::jinja
