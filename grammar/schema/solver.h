// Takes `$ref`, `allOf`, `anyOf`, `oneOf`, `not` and `if` out of a schema, one level at a time.
#pragma once

#include <map>
#include <optional>

#include "grammar/schema/shape.h"

namespace conclave::grammar {

// Any value of any of the shapes meets the goal.
struct Solution {
  Shapes shapes;
  // There are ways to break a schema that no shape can express, such as repeating an item. If one
  // was passed over, values may be missing here, and this is its keyword.
  const char* passed_over = nullptr;
};

// The contents of a shape are goals again, so a recursive schema comes back to a goal that is
// known.
class SchemaSolver {
 public:
  // To many validators a `format` asserts nothing, so no string breaks it. Unless `strict`, it can
  // still tell the members of a `oneOf` apart, and it gives way to a pattern that contradicts it.
  SchemaSolver(SchemaDocument& document, bool strict) : document_(document), strict_(strict) {}

  // Goals that differ only by references or repeats become equal.
  Goal Canonical(const Goal& goal) const;
  // The result lives as long as the solver. Refuses a schema that takes too many steps.
  const Solution& Solve(const Goal& goal) { return *SolveUnlessBegun(goal); }

 private:
  class Denial;

  // Null if the goal is being solved further up the stack.
  const Solution* SolveUnlessBegun(const Goal& goal);
  void CountStep(const OrderedJson& schema);
  static void Append(Shapes more, Shapes& shapes);

  // These give the parts of a shape that fit a schema. What it denies is only noted.
  Shapes Fit(Shapes shapes, const OrderedJson& schema);
  bool FitOwnKeywords(Shape& shape, const OrderedJson& schema);
  Shapes FitSubschemas(Shape shape, const OrderedJson& schema);
  Shapes FitAny(const Shapes& shapes, const OrderedJson& members, bool only_one);
  Shapes FitCondition(const Shapes& shapes, const OrderedJson& schema);
  Shapes FitDependencies(Shapes shapes, const OrderedJson& dependencies);
  Shapes FitListedContainers(Shapes shapes, const OrderedJson& schema, JsonType type);
  bool LacksARequiredMember(const Shape& shape);

  // The parts of a shape that fit nothing that it has noted as denied. It is in denial.cc.
  Shapes RuleOutDenied(Shape shape);

  SchemaDocument& document_;
  const bool strict_;
  std::map<Goal, std::optional<Solution>> solutions_;
  const char* passed_over_ = nullptr;  // for the innermost goal
  int steps_ = 0;
};

}  // namespace conclave::grammar
