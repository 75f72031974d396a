// A shape is all that some schemas, taken together, ask of a value of one type.
#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "grammar/schema/document.h"

namespace conclave::grammar {

enum class JsonType : uint8_t { kObject, kArray, kString, kNumber, kBoolean, kNull };

// Something that a value must fit, or must not.
template <typename Subject>
struct Demand {
  Subject subject;
  bool holds = true;

  auto operator<=>(const Demand&) const = default;
};

// All that is asked of one value, as parts of the document.
using Goal = std::vector<Demand<const OrderedJson*>>;

struct Bound {
  long double value;
  bool exclusive = false;

  bool operator==(const Bound&) const = default;
};

struct Shape {
  // An unevaluatedProperties or unevaluatedItems, and the `parts` whose evaluation it sees.
  struct Leftover {
    const OrderedJson* schema;
    size_t first_part;
    size_t end_part;

    bool operator==(const Leftover&) const = default;
  };

  // Any value of the type.
  static Shape Of(JsonType type);

  bool is_container() const { return type <= JsonType::kArray; }
  bool operator==(const Shape&) const = default;

  void Raise(Bound bound);
  void Lower(Bound bound);
  void Require(const std::string& name);
  void Forbid(const std::string& name);
  bool Requires(const std::string& name) const;

  // Call it after a change. False means that no value is left. True promises nothing.
  bool Settle();

  JsonType type;
  bool named = false;   // by `type`, `enum` or `const`
  bool hinted = false;  // by a keyword that applies only to this type
  Goal denied;          // schemas that are still to be ruled out

  // Not for containers. Once a shape lists its values, it needs none of the other fields.
  std::optional<std::vector<const OrderedJson*>> values;
  std::vector<const OrderedJson*> excluded;

  // Characters, items or members.
  int64_t min_size = 0;
  int64_t max_size = kUnbounded;

  std::optional<Bound> low;
  std::optional<Bound> high;
  std::optional<bool> whole;
  bool brief = false;  // A numeral with a point has under 30 characters.
  std::vector<Demand<long double>> divisors;

  std::vector<Demand<const Automaton*>> patterns;

  // The schemas that describe a container's contents, and what is asked of them besides.
  std::vector<const OrderedJson*> parts;
  std::vector<Leftover> leftovers;
  std::vector<std::string> required;
  std::map<std::string, Goal> members;
  std::map<size_t, Goal> items;
  bool unique = false;
  bool is_arguments = false;  // of a call
};

using Shapes = std::vector<Shape>;

JsonType TypeOf(const OrderedJson& value);

// What a schema's own keywords ask of a value of one type, one demand at a time. `narrow` adds the
// demand to a shape or, if `holds` is false, its opposite.
using Restriction = std::function<void(Shape& shape, bool holds)>;
std::vector<Restriction> RestrictionsOf(const OrderedJson& schema, JsonType type,
                                        SchemaDocument& document);

// Whether `type` leaves any value of that type.
bool AllowsType(const OrderedJson& schema, JsonType type);
// The values of that type in `const`, and those in `enum`: a list for each that is present.
std::vector<std::vector<const OrderedJson*>> ListsOfValues(const OrderedJson& schema,
                                                           JsonType type);

}  // namespace conclave::grammar
