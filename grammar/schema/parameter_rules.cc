#include "grammar/schema/parameter_rules.h"

#include <algorithm>
#include <memory>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "grammar/schema/contents.h"
#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"
#include "text/parsers/lookahead.h"
#include "text/parsers/tool_set.h"

namespace conclave::grammar {
namespace {

constexpr const char* kTool = "tool";
constexpr long double kLargestBesideStrings = 999'999'999'999'999'999;

// What TaggedValue may read as a value of a type, or a little more.
struct Reading {
  text::ValueTypes types;
  JsonType type;
  std::string_view pattern;
};
constexpr Reading kReadings[] = {
    {text::value_type::kObject, JsonType::kObject, R"(\{[^]*\})"},
    {text::value_type::kArray, JsonType::kArray, R"(\[[^]*\])"},
    {text::value_type::kInteger, JsonType::kNumber, R"(-?(0|[1-9]\d*))"},
    {text::value_type::kFraction, JsonType::kNumber, R"(-?\d+(\.\d+|(\.\d+)?[eE][+-]?\d+))"},
    {text::value_type::kBoolean, JsonType::kBoolean, "[Tt]rue|[Ff]alse"},
    {text::value_type::kNull, JsonType::kNull, "null|None"}};

// Whether any value that is read in this way fits the shape.
bool Covers(Shape shape, const Reading& reading) {
  shape.named = shape.hinted = false;
  if (reading.types == text::value_type::kInteger && shape.whole == true) shape.whole.reset();
  return shape == Shape::Of(reading.type);
}

// The strings that would be read as something else, which might not fit.
Automaton MisreadStrings(text::ValueTypes types, const Shapes& shapes) {
  const bool expects_string = (types & text::value_type::kString) != 0;
  std::string others = expects_string ? "[]" : R"(["'][^]*)";
  for (const Reading& reading : kReadings) {
    const auto covers = [&](const Shape& shape) { return Covers(shape, reading); };
    if ((!expects_string || (types & reading.types) != 0) && std::ranges::none_of(shapes, covers)) {
      others.append("|").append(reading.pattern);
    }
  }
  const bool is_trimmed = (types & text::value_type::kString) == text::value_type::kWord;
  return TextsMatching(fmt::format("^{0}*({1}){0}*${2}", R"([ \t\r\n])", others,
                                   is_trimmed ? R"(|^[ \t\r\n]|[ \t\r\n]$)" : ""));
}

// Narrows a shape that is not a string's to what would not be read as a string.
bool NarrowToReadable(Shape& shape, text::ValueTypes types) {
  if ((types & text::value_type::kString) == 0) return true;
  if (shape.type == JsonType::kNumber && (types & text::value_type::kFraction) == 0) {
    if (shape.whole == false) return false;
    shape.whole = true;
  }
  if (shape.type == JsonType::kNumber && !shape.values) {
    // A long numeral would be taken for text.
    shape.brief = true;
    shape.Raise({-kLargestBesideStrings});
    shape.Lower({kLargestBesideStrings});
  }
  const Reading& reading = *std::ranges::find(kReadings, shape.type, &Reading::type);
  return (types & reading.types) != 0 && shape.Settle();
}

class ParameterWriter {
 public:
  ParameterWriter(const text::ToolSet& tools, const text::ParameterSyntax& syntax, JsonRules& json)
      : tools_(tools),
        syntax_(syntax),
        json_(json),
        line_end_(syntax.value_has_own_lines ? "\n" : ""),
        value_end_(line_end_ + std::string(syntax.value_end)) {}

  Symbol Named(const std::string& name, const Goal& value) {
    const char stops[] = {syntax_.key_end.front(), '\n', '\0'};
    if (name.size() > text::Lookahead::kMaxWordBytes ||
        name.find_first_of(stops) != std::string::npos) {
      RefuseSchema("`properties` has the name \"{}\", which this model's calls cannot hold",
                   Printable(name, 60));
    }
    return Parameter(Literal(name), value, tools_.TypesOf(kTool, name));
  }

  // A name that the schema lists elsewhere would be read with the types that it has there.
  Symbol Other(const TextSet& names, const Goal& value) {
    const Automaton texts = Without(names.texts, OneOfTexts(tools_.ParameterNames(kTool)));
    const std::string_view end = syntax_.key_end.substr(0, 1);
    return Parameter(json_.BareNames(texts, names, std::string(end)), value,
                     tools_.TypesOfOthers(kTool), end.size());
  }

 private:
  // `name` includes the first `taken` bytes of the marker that ends it.
  Symbol Parameter(const Symbol& name, const Goal& value, text::ValueTypes types,
                   size_t taken = 0) {
    // DSML says of each value whether it is a string.
    const bool is_marked = !syntax_.json_key_end.empty();
    const Symbol before_string = Marker(syntax_.key_end.substr(taken));
    const Symbol before_json =
        is_marked ? Marker(syntax_.json_key_end.substr(taken)) : before_string;
    const Shapes shapes = json_.ShapesOf(value);
    Alternatives values;
    for (Shape shape : shapes) {
      if (shape.type == JsonType::kString) {
        const Automaton misread = is_marked ? Automaton() : MisreadStrings(types, shapes);
        values.push_back({before_string, String(shape, misread)});
      } else if (is_marked || NarrowToReadable(shape, types)) {
        values.push_back({before_json, json_.Value(shape), Literal(value_end_)});
      }
    }
    Rules& rules = json_.rules();
    return rules.Add(
        {{Literal(syntax_.key_begin), name, rules.Add(std::move(values)), json_.spaces()}});
  }

  // A line break inside the marker may be left out.
  Symbol Marker(std::string_view marker) {
    const size_t line_break = marker.find('\n');
    if (line_break == std::string_view::npos) return Literal(std::string(marker) + line_end_);
    return json_.rules().Add({{Literal(marker.substr(0, line_break)), json_.spaces(),
                               Marker(marker.substr(line_break + 1))}});
  }

  Symbol String(const Shape& shape, const Automaton& misread) {
    if (!shape.values) {
      TextSet set = JsonRules::TextsOf(shape);
      set.texts = Without(set.texts, misread);
      return json_.text().Bare(set, value_end_);
    }
    Alternatives texts;
    for (const OrderedJson* value : *shape.values) {
      const auto& text = value->get_ref<const std::string&>();
      if (misread.Accepts(text) || text.find(syntax_.value_end) != std::string::npos) continue;
      texts.push_back({Literal(text + value_end_)});
    }
    return json_.rules().Add(std::move(texts));
  }

  const text::ToolSet& tools_;
  const text::ParameterSyntax& syntax_;
  JsonRules& json_;
  const std::string line_end_;
  const std::string value_end_;
};

}  // namespace

Symbol ParameterRules(const OrderedJson& schema, const text::ParameterSyntax& syntax,
                      JsonRules& json) {
  const auto tools = text::ToolSet::Create({{kTool, schema.is_object() ? schema.dump() : "{}"}});
  if (!tools.ok()) RefuseSchema("{}", Message(tools.status()));
  ParameterWriter writer(**tools, syntax, json);
  const ObjectSyntax object = {{.separator = Literal(""), .end = Literal("")},
                               std::bind_front(&ParameterWriter::Named, &writer),
                               std::bind_front(&ParameterWriter::Other, &writer)};
  Alternatives alternatives;
  for (const Shape& shape : json.ArgumentsOf(schema)) {
    if (NeedsSeveralOtherNames(shape)) {
      RefuseSchema("a `minProperties` of {} cannot be enforced on parameters that are not listed",
                   shape.min_size);
    }
    alternatives.push_back({json.spaces(), json.Members(shape, object)});
  }
  return json.rules().Add(std::move(alternatives));
}

}  // namespace conclave::grammar
