#include "text/jinja/printing.h"

#include <utf8proc.h>

#include <algorithm>
#include <cmath>

#include "base/unicode.h"
#include "text/jinja/error.h"
#include "text/jinja/operators.h"

namespace conclave::text::jinja {
namespace {

// fmt chooses the same shortest digits as Python, and the same point to switch to an exponent.
std::string FloatText(double number) {
  if (std::isnan(number)) return "nan";
  const std::string text = fmt::format("{}", number);
  return text.find_first_of(".en") == std::string::npos ? text + ".0" : text;
}

// Writes `text` in quotes. `escape` gives a character's escape, or nothing if it needs none.
void PrintQuoted(std::string_view text, char quote, const auto& escape, StringBuilder& out) {
  Budget::SpendOnScan(text.size());
  out << std::string_view(&quote, 1);
  size_t written = 0;
  for (size_t end = 0; end < text.size();) {
    const size_t start = end;
    const char32_t character = NextCharacter(text, end);
    const size_t common = std::u32string_view(U"\\\n\r\t").find(character);
    std::string escaped;
    if (common != std::string_view::npos) {
      escaped = {'\\', "\\nrt"[common]};
    } else {
      escaped = character == static_cast<char32_t>(quote) ? std::string{'\\', quote}
                                                          : escape(uint32_t{character});
    }
    if (escaped.empty()) continue;
    out << text.substr(written, start - written) << escaped;
    written = end;
  }
  out << text.substr(written) << std::string_view(&quote, 1);
}

std::string PythonEscape(uint32_t character) {
  const char category = utf8proc_category_string(static_cast<utf8proc_int32_t>(character))[0];
  if (character == ' ' || (category != 'C' && category != 'Z')) return "";
  if (character < 0x100) return fmt::format("\\x{:02x}", character);
  if (character < 0x10000) return fmt::format("\\u{:04x}", character);
  return fmt::format("\\U{:08x}", character);
}

std::string JsonEscape(uint32_t character, bool ensure_ascii) {
  if (character == '\b') return "\\b";
  if (character == '\f') return "\\f";
  if (character >= ' ' && (character < 0x7F || !ensure_ascii)) return "";
  if (character < 0x10000) return fmt::format("\\u{:04x}", character);
  return fmt::format("\\u{:04x}\\u{:04x}", 0xD7C0 + (character >> 10),
                     0xDC00 + (character & 0x3FF));
}

void PrintItems(const Value& list, StringBuilder& out) {
  const bool is_tuple = list.is(Type::kTuple);
  out << (is_tuple ? "(" : "[");
  std::string_view separator;
  for (const Value& item : list.items()) {
    PrintRepresentation(item, out << std::exchange(separator, ", "));
  }
  if (is_tuple && list.items().size() == 1) out << ",";
  out << (is_tuple ? ")" : "]");
}

void PrintEntries(const Value& dict, StringBuilder& out) {
  out << (dict.is(Type::kDict) ? "{" : "<Namespace {");
  std::string_view separator;
  for (const auto& [key, value] : dict.entries()) {
    PrintRepresentation(key, out << std::exchange(separator, ", "));
    PrintRepresentation(value, out << ": ");
  }
  out << (dict.is(Type::kDict) ? "}" : "}>");
}

class JsonWriter {
 public:
  JsonWriter(const JsonStyle& style, StringBuilder& out) : style_(style), out_(out) {}

  void Write(const Value& value) {
    if (value.is(Type::kString)) {
      const auto escape = [&](uint32_t character) {
        return JsonEscape(character, style_.ensure_ascii);
      };
      PrintQuoted(value.string(), '"', escape, out_);
    } else if (value.is_list_or_tuple()) {
      WriteAll("[", value.items(), "]");
    } else if (value.is(Type::kDict)) {
      WriteAll("{", style_.sort_keys ? Sorted(value.entries()) : value.entries(), "}");
    } else {
      out_ << Scalar(value);
    }
  }

 private:
  static std::string Scalar(const Value& value) {
    if (value.is(Type::kNone)) return "null";
    if (value.is(Type::kBoolean)) return value.IsTrue() ? "true" : "false";
    if (!value.is_number()) value.Reject("something that JSON can hold");
    if (std::isnan(value.number())) return "NaN";
    if (std::isinf(value.number())) return value.number() > 0 ? "Infinity" : "-Infinity";
    return ToText(value).string();
  }

  static Entries Sorted(Entries entries) {
    std::ranges::stable_sort(entries, Less, &Entries::value_type::first);
    return entries;
  }

  void Write(const Entries::value_type& entry) {
    Write(entry.first.is(Type::kString) ? entry.first : Value(Scalar(entry.first)));
    out_ << style_.key_separator;
    Write(entry.second);
  }

  void WriteAll(std::string_view opening, const auto& elements, std::string_view closing) {
    out_ << opening;
    ++level_;
    std::string_view separator;
    for (const auto& element : elements) {
      out_ << std::exchange(separator, style_.item_separator);
      BreakLine();
      Write(element);
    }
    --level_;
    if (!elements.empty()) BreakLine();
    out_ << closing;
  }

  void BreakLine() {
    if (style_.indent) (out_ << "\n").Repeat(*style_.indent, level_);
  }

  const JsonStyle& style_;
  StringBuilder& out_;
  int level_ = 0;
};

}  // namespace

void Print(const Value& value, StringBuilder& out) {
  if (value.is(Type::kString)) {
    out << value.string();
  } else if (!value.is(Type::kUndefined)) {
    PrintRepresentation(value, out);
  }
}

Value ToText(const Value& value) {
  if (value.is(Type::kString)) return value;
  StringBuilder text;
  Print(value, text);
  return text.Finish();
}

void PrintRepresentation(const Value& value, StringBuilder& out) {
  if (value.has_items()) return PrintItems(value, out);
  switch (value.type()) {
    case Type::kUndefined:
      out << "Undefined";
      return;
    case Type::kNone:
      out << "None";
      return;
    case Type::kBoolean:
      out << (value.IsTrue() ? "True" : "False");
      return;
    case Type::kInteger:
      out << fmt::format("{}", value.integer());
      return;
    case Type::kFloat:
      out << FloatText(value.number());
      return;
    case Type::kString: {
      const std::string_view text = value.string();
      const bool only_single = text.find('\'') < text.size() && text.find('"') >= text.size();
      if (value.is_markup()) out << "Markup(";
      PrintQuoted(text, only_single ? '"' : '\'', PythonEscape, out);
      if (value.is_markup()) out << ")";
      return;
    }
    case Type::kDict:
    case Type::kNamespace:
      return PrintEntries(value, out);
    default:  // Python would print an address
      out << "<" << value.type_name() << ">";
  }
}

std::string ToJson(const Value& value, const JsonStyle& style) {
  StringBuilder json;
  JsonWriter(style, json).Write(value);
  return json.Finish();
}

}  // namespace conclave::text::jinja
