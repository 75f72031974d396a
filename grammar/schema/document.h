// A JSON Schema as the client wrote it: its keywords, its references and its patterns.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "grammar/schema/automaton.h"

namespace conclave::grammar {

// These give null, or nothing to iterate over, if the keyword is absent or null. They refuse a
// value of the wrong type.
const OrderedJson* Keyword(const OrderedJson& schema, const char* name);
const OrderedJson& ListKeyword(const OrderedJson& schema, const char* name);
const OrderedJson& ObjectKeyword(const OrderedJson& schema, const char* name);
const std::string* TextKeyword(const OrderedJson& schema, const char* name);
std::optional<long double> NumberKeyword(const OrderedJson& schema, const char* name);
// At most kUnbounded.
std::optional<int64_t> CountKeyword(const OrderedJson& schema, const char* name);

// It holds any 64-bit integer exactly.
long double NumberOf(const OrderedJson& number);
// `keyword` is for the error, if `name` is no string.
const std::string& NameIn(const OrderedJson& name, std::string_view keyword);

// The schemas of an array's first items, and of all others, under any draft's keywords.
const OrderedJson& PrefixOf(const OrderedJson& schema);
const OrderedJson* OtherItemsOf(const OrderedJson& schema);

// A keyword that marks what SchemaOfValue makes of an array or object.
inline constexpr const char* kValueMark = "$value";

// A part of a schema is known by its address, so whatever this returns lives as long as it does.
class SchemaDocument {
 public:
  explicit SchemaDocument(const OrderedJson& root);

  // What the schema's `$ref` points to, or null if it has none.
  const OrderedJson* Referent(const OrderedJson& schema) const;
  // Follows references for as long as only annotations stand beside them.
  const OrderedJson& Resolved(const OrderedJson& schema) const;

  // A schema that only `value` fits. For an array or object, it has no `const` at the top.
  const OrderedJson& SchemaOfValue(const OrderedJson& value);

  const Automaton& Matching(const std::string& pattern);
  // Null for an unknown format.
  const Automaton* OfFormat(const std::string& format);

 private:
  void Index(const OrderedJson& node, const OrderedJson* resource);

  // A resource is the root, or a part that has an `$id`. References are relative to theirs.
  std::map<std::string, const OrderedJson*, std::less<>> resources_;
  std::map<std::pair<const OrderedJson*, std::string>, const OrderedJson*> anchors_;
  std::map<const OrderedJson*, const OrderedJson*> resource_of_reference_;
  std::map<std::string, OrderedJson> schemas_of_values_;
  std::map<std::string, Automaton> patterns_;
  std::map<std::string, std::optional<Automaton>> formats_;
};

}  // namespace conclave::grammar
