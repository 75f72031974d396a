// The half of SchemaSolver that finds the values which do not fit a schema.

#include <algorithm>
#include <utility>

#include "grammar/schema/contents.h"
#include "grammar/schema/solver.h"

namespace conclave::grammar {

// Collects the ways in which the values of one shape can break a schema. It is safe to miss one.
// Often the shape breaks the schema as it is, as with the members of a tagged union. That way is
// then kept alone, since otherwise the ways would multiply with each member.
class SchemaSolver::Denial {
 public:
  Denial(SchemaSolver& solver, const Shape& shape) : solver_(solver), shape_(shape) {}

  Shapes TakeWays() { return std::move(ways_); }

  void Break(const OrderedJson& schema) {
    if (certain_) return;
    solver_.CountStep(schema);
    if (schema == false || !AllowsType(schema, shape_.type)) AddCertain(shape_);
    if (schema.is_boolean() || certain_) return;
    for (const Restriction& narrow : RestrictionsOf(schema, shape_.type, solver_.document_)) {
      Shape way = shape_;
      narrow(way, /*holds=*/false);
      Add(std::move(way));
    }
    if (shape_.type == JsonType::kObject) BreakObject(schema);
    if (shape_.type == JsonType::kArray) BreakArray(schema);
    if (shape_.type == JsonType::kString) BreakFormat(schema);
    if (shape_.is_container()) BreakListedContainers(schema);
    BreakSubschemas(schema);
  }

 private:
  using Schemas = std::vector<const OrderedJson*>;

  void Add(Shape way) {
    if (certain_ || !way.Settle()) return;
    if (way == shape_) return AddCertain(std::move(way));
    Append({std::move(way)}, ways_);
  }

  // For a way that loses none of the values that would be written.
  void AddCertain(Shape way) {
    if (!std::exchange(certain_, true)) ways_ = {std::move(way)};
  }

  // Asking for more does not make a type likelier to be meant.
  void AddFitting(Shapes ways) {
    for (Shape& way : ways) {
      way.hinted = shape_.hinted;
      Add(std::move(way));
    }
  }

  void PassOver(const OrderedJson& schema, std::initializer_list<const char*> keywords) {
    for (const char* keyword : keywords) {
      if (!certain_ && Keyword(schema, keyword) != nullptr) solver_.passed_over_ = keyword;
    }
  }

  void BreakEach(const Schemas& schemas) {
    if (certain_) return;
    Shapes ways = {shape_};
    bool certain = true;
    for (const OrderedJson* schema : schemas) {
      Shapes narrower;
      for (const Shape& way : ways) {
        Denial denial(solver_, way);
        denial.Break(*schema);
        certain &= denial.certain_;
        Append(denial.TakeWays(), narrower);
      }
      ways = std::move(narrower);
    }
    for (Shape& way : ways) certain ? AddCertain(std::move(way)) : Add(std::move(way));
  }

  void BreakListedContainers(const OrderedJson& schema) {
    for (Schemas values : ListsOfValues(schema, shape_.type)) {
      for (const OrderedJson*& value : values) value = &solver_.document_.SchemaOfValue(*value);
      BreakEach(values);
    }
  }

  void BreakSubschemas(const OrderedJson& schema) {
    if (const OrderedJson* referent = solver_.document_.Referent(schema)) Break(*referent);
    for (const OrderedJson& member : ListKeyword(schema, "allOf")) Break(member);
    for (const char* keyword : {"anyOf", "oneOf"}) {
      Schemas members;
      for (const OrderedJson& member : ListKeyword(schema, keyword)) members.push_back(&member);
      if (Keyword(schema, keyword) != nullptr) BreakEach(members);
    }
    if (certain_) return;
    if (const OrderedJson* opposite = Keyword(schema, "not")) {
      AddFitting(solver_.Fit({shape_}, *opposite));
    }
    if (const OrderedJson* condition = Keyword(schema, "if")) {
      if (const OrderedJson* otherwise = Keyword(schema, "else")) BreakEach({condition, otherwise});
      if (const OrderedJson* then = Keyword(schema, "then")) {
        Shape way = shape_;
        way.denied.push_back({then, false});
        AddFitting(solver_.Fit({way}, *condition));
      }
    }
    PassOver(schema, {"oneOf"});
  }

  // A format's automaton lacks some rare strings, so only a pattern that has none of its own
  // counts.
  void BreakFormat(const OrderedJson& schema) {
    const std::string* format = TextKeyword(schema, "format");
    const Automaton* texts = format == nullptr ? nullptr : solver_.document_.OfFormat(*format);
    if (texts == nullptr) return;
    for (const auto& [pattern, holds] : shape_.patterns) {
      if (!solver_.strict_ && holds && Intersection(*pattern, *texts).empty()) {
        AddCertain(shape_);
      }
    }
    PassOver(schema, {"format"});
  }

  void BreakObject(const OrderedJson& schema) {
    std::vector<std::string> names = NamesIn(shape_);
    const bool is_open = TakesOtherNames(shape_);
    for (const std::string& name : RequiredBy(schema)) {
      Shape way = shape_;
      way.Forbid(name);
      const bool is_written = is_open || std::ranges::count(names, name) > 0;
      is_written ? Add(std::move(way)) : AddCertain(std::move(way));
    }
    const OrderedJson& properties = ObjectKeyword(schema, "properties");
    for (const auto& each : properties.items()) {
      if (is_open && std::ranges::count(names, each.key()) == 0) names.push_back(each.key());
    }
    // A tag is the likeliest to settle it.
    const auto tag = std::ranges::find_if(names, [&](const std::string& name) {
      return properties.contains(name) &&
             (properties[name].contains("const") || properties[name].contains("enum"));
    });
    if (tag != names.end()) std::rotate(names.begin(), tag, tag + 1);
    for (const std::string& name : names) {
      for (const auto& demand : GoalOfMember(schema, name, solver_.document_)) {
        BreakMember(name, *demand.subject);
      }
    }
    PassOver(schema,
             {"properties", "patternProperties", "additionalProperties", "propertyNames",
              "unevaluatedProperties", "dependencies", "dependentRequired", "dependentSchemas"});
  }

  void BreakMember(const std::string& name, const OrderedJson& schema) {
    if (certain_) return;
    Shape way = shape_;
    way.Require(name);
    way.members[name].push_back({&schema, false});
    AddIfPossible(std::move(way), GoalOfMember(shape_, name, solver_.document_), schema,
                  shape_.Requires(name));
  }

  // Of the items after the prefix, only the first is tried.
  void BreakArray(const OrderedJson& schema) {
    const OrderedJson& prefix = PrefixOf(schema);
    for (size_t index = 0; index < prefix.size(); ++index) BreakItem(index, prefix[index]);
    if (const OrderedJson* others = OtherItemsOf(schema)) BreakItem(prefix.size(), *others);
    PassOver(schema, {"items", "contains", "uniqueItems", "unevaluatedItems"});
  }

  void BreakItem(size_t index, const OrderedJson& schema) {
    if (certain_) return;
    Shape way = shape_;
    way.min_size = std::max<int64_t>(way.min_size, index + 1);
    way.items[index].push_back({&schema, false});
    AddIfPossible(std::move(way), GoalOfItem(shape_, index), schema,
                  std::cmp_less(index, shape_.min_size));
  }

  // In `way`, a value inside, whose goal was `goal`, is present and breaks `schema`.
  void AddIfPossible(Shape way, Goal goal, const OrderedJson& schema, bool was_present) {
    const Solution* before = was_present ? solver_.SolveUnlessBegun(goal) : nullptr;
    goal.push_back({&schema, false});
    const Solution* after = solver_.SolveUnlessBegun(goal);
    if (after != nullptr && after->shapes.empty()) return;
    if (before == nullptr || after == nullptr || before->shapes != after->shapes) {
      return Add(std::move(way));
    }
    // Later demands can only shorten a list of values, so this one need not be remembered.
    const bool is_listed = before->passed_over == nullptr &&
                           std::ranges::all_of(before->shapes, [](const Shape& each) {
                             return each.values.has_value();
                           });
    AddCertain(is_listed ? shape_ : way);
  }

  SchemaSolver& solver_;
  const Shape& shape_;
  Shapes ways_;
  bool certain_ = false;
};

Shapes SchemaSolver::RuleOutDenied(Shape shape) {
  const Goal denied = std::exchange(shape.denied, {});
  Shapes shapes = {std::move(shape)};
  for (const auto& demand : denied) {
    Shapes left;
    for (const Shape& each : shapes) {
      Denial denial(*this, each);
      denial.Break(*demand.subject);
      for (Shape& way : denial.TakeWays()) Append(RuleOutDenied(std::move(way)), left);
    }
    shapes = std::move(left);
  }
  return shapes;
}

}  // namespace conclave::grammar
