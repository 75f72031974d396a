#include "grammar/schema/solver.h"

#include <algorithm>
#include <iterator>
#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "grammar/schema/contents.h"
#include "grammar/schema/refusal.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

constexpr int kMaxSteps = 1'000'000;
constexpr size_t kMaxShapes = 2048;
constexpr int64_t kMaxContained = 256;

[[noreturn]] void RefuseExpansion() {
  RefuseSchema(
      "it is too complex: its `anyOf`, `oneOf`, `allOf`, `not` and `if` make too many cases");
}

bool HasAny(const OrderedJson& schema, std::initializer_list<const char*> keywords) {
  return std::ranges::any_of(keywords,
                             [&](const char* each) { return Keyword(schema, each) != nullptr; });
}

bool DescribesContents(const OrderedJson& schema, JsonType type) {
  if (type == JsonType::kArray) {
    return HasAny(schema, {"items", "prefixItems", "unevaluatedItems"});
  }
  return type == JsonType::kObject &&
         HasAny(schema, {"properties", "patternProperties", "additionalProperties", "propertyNames",
                         "unevaluatedProperties"});
}

// The items that `contains` asks for come first.
void FitArrayKeywords(Shape& array, const OrderedJson& schema) {
  array.unique |= schema.value("uniqueItems", OrderedJson()) == true;
  const OrderedJson* contained = Keyword(schema, "contains");
  if (contained == nullptr) return;
  const int64_t count = CountKeyword(schema, "minContains").value_or(1);
  if (HasAny(schema, {"maxContains"})) RefuseSchema("`maxContains` cannot be enforced");
  if (count > kMaxContained) RefuseSchema("`minContains` is above {}", kMaxContained);
  const size_t first = array.items.size();
  for (size_t index = first; index < first + count; ++index)
    array.items[index].push_back({contained});
  if (count > 0) array.min_size = std::max<int64_t>(array.min_size, first + count);
  array.hinted = true;
}

void FitFormat(Shape& string, const OrderedJson& schema, SchemaDocument& document, bool strict) {
  const std::string* format = TextKeyword(schema, "format");
  const Automaton* texts = format == nullptr ? nullptr : document.OfFormat(*format);
  if (texts == nullptr) return;
  // Zod writes a time with no zone in this way.
  const std::string* pattern = TextKeyword(schema, "pattern");
  if (pattern != nullptr && Intersection(*texts, document.Matching(*pattern)).empty()) {
    if (!strict) return;
    RefuseSchema("no string fits both the `format` {} and the `pattern` beside it. Remove one",
                 *format);
  }
  string.patterns.push_back({texts});
  string.hinted = true;
}

// Enums with a title for each value are written as a `oneOf` of constants, which may be long. This
// finds the members that a member may overlap with, without comparing all pairs.
class Rivals {
 public:
  explicit Rivals(const OrderedJson& members) {
    for (const OrderedJson& member : members) {
      all_.push_back(&member);
      const OrderedJson* constant = ConstantOf(member);
      (constant == nullptr ? others_ : by_constant_[*constant]).push_back(&member);
    }
  }

  // In their order.
  std::vector<const OrderedJson*> Of(const OrderedJson& member) const {
    std::vector<const OrderedJson*> rivals;
    if (const OrderedJson* constant = ConstantOf(member)) {
      std::ranges::merge(others_, by_constant_.at(*constant), std::back_inserter(rivals));
    } else {
      rivals = all_;
    }
    std::erase(rivals, &member);
    return rivals;
  }

 private:
  static const OrderedJson* ConstantOf(const OrderedJson& member) {
    const OrderedJson* constant = Keyword(member, "const");
    return constant != nullptr && constant->is_primitive() ? constant : nullptr;
  }

  std::vector<const OrderedJson*> all_;
  std::vector<const OrderedJson*> others_;
  std::map<OrderedJson, std::vector<const OrderedJson*>> by_constant_;
};

// Adds the values that `more` lists to `shape`, if that is all in which they differ.
bool Absorb(const Shape& more, Shape& shape) {
  if (!more.values || !shape.values) return more == shape;
  const auto rest = [](const Shape& each) {
    return std::tie(each.type, each.named, each.hinted, each.denied);
  };
  if (rest(more) != rest(shape)) return false;
  for (const OrderedJson* value : *more.values) {
    if (std::ranges::count(*shape.values, value) == 0) shape.values->push_back(value);
  }
  return true;
}

Shapes Denying(Shapes shapes, const OrderedJson& schema) {
  for (Shape& shape : shapes) shape.denied.push_back({&schema, false});
  return shapes;
}

}  // namespace

Goal SchemaSolver::Canonical(const Goal& goal) const {
  Goal canonical;
  for (auto demand : goal) {
    demand.subject = &document_.Resolved(*demand.subject);
    if (std::ranges::count(canonical, demand) == 0) canonical.push_back(demand);
  }
  return canonical;
}

const Solution* SchemaSolver::SolveUnlessBegun(const Goal& goal) {
  const auto [place, is_new] = solutions_.try_emplace(Canonical(goal));
  auto& [demands, solution] = *place;
  if (!is_new) return solution ? &*solution : nullptr;

  const char* const outer = std::exchange(passed_over_, nullptr);
  Shapes shapes;
  for (int type = 0; type <= static_cast<int>(JsonType::kNull); ++type) {
    shapes.push_back(Shape::Of(static_cast<JsonType>(type)));
  }
  for (const auto& [schema, holds] : demands) {
    if (std::ranges::count(demands, Goal::value_type{schema, !holds}) > 0) shapes.clear();
    shapes = holds ? Fit(std::move(shapes), *schema) : Denying(std::move(shapes), *schema);
  }
  Shapes left;
  for (Shape& shape : shapes) Append(RuleOutDenied(std::move(shape)), left);
  solution = {std::move(left), std::exchange(passed_over_, outer)};
  return &*solution;
}

void SchemaSolver::CountStep(const OrderedJson& schema) {
  OnXGrammarProgress();
  if (++steps_ > kMaxSteps) RefuseExpansion();
  if (!schema.is_object() && !schema.is_boolean()) {
    RefuseSchema("a schema must be an object or a boolean, and one is of type {}",
                 schema.type_name());
  }
  for (const char* keyword : {"$dynamicRef", "$recursiveRef"}) {
    if (schema.contains(keyword)) RefuseSchema("`{}` cannot be enforced", keyword);
  }
}

void SchemaSolver::Append(Shapes more, Shapes& shapes) {
  for (Shape& shape : more) {
    const auto absorbs = [&](Shape& each) { return Absorb(shape, each); };
    if (std::ranges::none_of(shapes, absorbs)) shapes.push_back(std::move(shape));
  }
  if (shapes.size() > kMaxShapes) RefuseExpansion();
}

Shapes SchemaSolver::Fit(Shapes shapes, const OrderedJson& schema) {
  Shapes fitting;
  for (Shape& shape : shapes) {
    CountStep(schema);
    const size_t first_part = shape.parts.size();
    if (schema == false || !FitOwnKeywords(shape, schema)) continue;
    const OrderedJson* leftover = nullptr;
    if (shape.type == JsonType::kObject) leftover = Keyword(schema, "unevaluatedProperties");
    if (shape.type == JsonType::kArray) leftover = Keyword(schema, "unevaluatedItems");
    Shapes found = FitSubschemas(std::move(shape), schema);
    for (Shape& each : found) {
      if (leftover != nullptr) each.leftovers.push_back({leftover, first_part, each.parts.size()});
    }
    Append(std::move(found), fitting);
  }
  return fitting;
}

bool SchemaSolver::FitOwnKeywords(Shape& shape, const OrderedJson& schema) {
  if (schema.is_boolean()) return true;
  if (!AllowsType(schema, shape.type)) return false;
  shape.named |= HasAny(schema, {"type", "enum"}) || schema.contains("const");
  for (const Restriction& narrow : RestrictionsOf(schema, shape.type, document_)) {
    narrow(shape, /*holds=*/true);
    shape.hinted = true;
  }
  if (DescribesContents(schema, shape.type)) {
    shape.parts.push_back(&schema);
    shape.hinted = true;
  }
  if (shape.type == JsonType::kArray) FitArrayKeywords(shape, schema);
  if (shape.type == JsonType::kObject) {
    for (const std::string& name : RequiredBy(schema)) shape.Require(name);
    shape.hinted |= !shape.required.empty();
  }
  if (shape.type == JsonType::kString) FitFormat(shape, schema, document_, strict_);
  return shape.Settle();
}

Shapes SchemaSolver::FitSubschemas(Shape shape, const OrderedJson& schema) {
  const JsonType type = shape.type;
  Shapes shapes;
  shapes.push_back(std::move(shape));
  if (type <= JsonType::kArray) shapes = FitListedContainers(std::move(shapes), schema, type);
  if (const OrderedJson* referent = document_.Referent(schema)) {
    shapes = Fit(std::move(shapes), *referent);
  }
  for (const OrderedJson& member : ListKeyword(schema, "allOf")) {
    shapes = Fit(std::move(shapes), member);
  }
  if (HasAny(schema, {"anyOf"})) shapes = FitAny(shapes, ListKeyword(schema, "anyOf"), false);
  if (HasAny(schema, {"oneOf"})) shapes = FitAny(shapes, ListKeyword(schema, "oneOf"), true);
  if (HasAny(schema, {"not"})) shapes = Denying(std::move(shapes), schema["not"]);
  if (HasAny(schema, {"if"})) shapes = FitCondition(shapes, schema);
  if (type != JsonType::kObject) return shapes;
  for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) {
    shapes = FitDependencies(std::move(shapes), ObjectKeyword(schema, keyword));
  }
  return shapes;
}

Shapes SchemaSolver::FitAny(const Shapes& shapes, const OrderedJson& members, bool only_one) {
  Shapes fitting;
  std::optional<Rivals> rivals;
  for (const OrderedJson& member : members) {
    Shapes found = Fit(shapes, member);
    if (only_one && !found.empty()) {
      if (!rivals) rivals.emplace(members);
      for (const OrderedJson* other : rivals->Of(member)) {
        OnXGrammarProgress();
        found = Denying(std::move(found), *other);
      }
    }
    Append(std::move(found), fitting);
  }
  return fitting;
}

Shapes SchemaSolver::FitCondition(const Shapes& shapes, const OrderedJson& schema) {
  Shapes met = Fit(shapes, schema["if"]);
  // Cases that cannot arise are dropped at once, or conditions would be tried in every combination.
  std::erase_if(met, [&](const Shape& shape) { return LacksARequiredMember(shape); });
  if (HasAny(schema, {"then"})) met = Fit(std::move(met), schema["then"]);
  Shapes others = Denying(shapes, schema["if"]);
  std::erase_if(others, [&](Shape shape) {
    shape.denied = {shape.denied.back()};
    return shape.type != JsonType::kObject && RuleOutDenied(std::move(shape)).empty();
  });
  if (HasAny(schema, {"else"})) others = Fit(std::move(others), schema["else"]);
  Append(std::move(others), met);
  return met;
}

Shapes SchemaSolver::FitDependencies(Shapes shapes, const OrderedJson& dependencies) {
  for (const auto& [name, dependency] : dependencies.items()) {
    Shapes present = shapes;
    for (Shape& shape : present) {
      shape.Require(name);
      if (!dependency.is_array()) continue;
      for (const OrderedJson& other : dependency) shape.Require(NameIn(other, "dependentRequired"));
    }
    if (!dependency.is_array()) present = Fit(std::move(present), dependency);
    for (Shape& shape : shapes) shape.Forbid(name);
    Append(std::move(present), shapes);
    std::erase_if(shapes, [](Shape& shape) { return !shape.Settle(); });
  }
  return shapes;
}

Shapes SchemaSolver::FitListedContainers(Shapes shapes, const OrderedJson& schema, JsonType type) {
  for (const auto& values : ListsOfValues(schema, type)) {
    Shapes fitting;
    for (const OrderedJson* value : values) {
      Append(Fit(shapes, document_.SchemaOfValue(*value)), fitting);
    }
    shapes = std::move(fitting);
  }
  return shapes;
}

bool SchemaSolver::LacksARequiredMember(const Shape& shape) {
  return std::ranges::any_of(shape.required, [&](const std::string& name) {
    const Solution* member = SolveUnlessBegun(GoalOfMember(shape, name, document_));
    return member != nullptr && member->shapes.empty() && member->passed_over == nullptr;
  });
}

}  // namespace conclave::grammar
