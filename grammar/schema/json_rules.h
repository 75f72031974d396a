// The rules for the JSON values that meet a goal.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "grammar/schema/rules.h"
#include "grammar/schema/schema_grammar.h"
#include "grammar/schema/solver.h"
#include "grammar/schema/text_rules.h"

namespace conclave::grammar {

// How a list of members or items is written, after whatever opens it.
struct ListSyntax {
  Symbol separator;
  Symbol end;
};

// How an object's members are written.
struct ObjectSyntax {
  ListSyntax list;
  std::function<Symbol(const std::string& name, const Goal& value)> member;
  std::function<Symbol(const TextSet& names, const Goal& value)> other_member;
};

class JsonRules {
 public:
  // `strict` is as in CallSchema.
  JsonRules(const OrderedJson& root, bool strict, const ValueStyle& style, Rules& rules,
            TextRules& text);

  Rules& rules() { return rules_; }
  TextRules& text() { return text_; }
  const Symbol& spaces() const { return spaces_; }

  // Where no type is named but keywords hint at some, as `properties` does, only those are written.
  Shapes ShapesOf(const Goal& goal);
  // The objects that fit a tool's schema.
  Shapes ArgumentsOf(const OrderedJson& schema);
  // The shape must be a string's, and not list its values.
  static TextSet TextsOf(const Shape& string);

  // Those of the names that can stand without quotes, and then `end`.
  Symbol BareNames(const Automaton& names, const TextSet& lengths, const std::string& end);

  // A rule matches nothing if no value fits.
  Symbol Value(const Goal& goal);
  Symbol Value(const Shape& shape);
  // Names that are not listed can repeat, and each time count towards `minProperties`.
  Symbol Members(const Shape& object, const ObjectSyntax& syntax);

 private:
  struct Entry {
    Symbol rule;
    bool required = false;
  };

  Symbol Spelt(const OrderedJson& scalar);
  Symbol String(const TextSet& set);
  Symbol Key(const std::string& name);
  Symbol Listed(const Shape& shape);
  Symbol Number(const Shape& number);
  Symbol Object(const Shape& object);
  // One member that the object does not list, if it can have any.
  Alternatives OtherMember(const Shape& object, const ObjectSyntax& syntax);
  std::vector<TextSet> OtherNames(const Shape& object);
  Symbol Array(const Shape& array);
  Symbol Items(const Shape& array, const ListSyntax& syntax);
  // Each value that the items may have, if they are all listed and the same for all items.
  std::optional<std::vector<Symbol>> ListedItems(const Shape& array);

  // Some of the entries, as many as `sizes` allows, and then any number of `others`.
  Symbol InOrder(const std::vector<Entry>& entries, const Shape& sizes, const ListSyntax& syntax,
                 const Alternatives& others);
  Symbol Rest(int64_t count, const Shape& sizes, const ListSyntax& syntax,
              const Alternatives& others);
  Symbol InAnyOrder(const std::vector<Symbol>& items, const Shape& sizes, const ListSyntax& syntax);
  ListSyntax JsonList(std::string_view end);

  const bool strict_;
  const bool is_gemma_;
  SchemaDocument document_;
  SchemaSolver solver_{document_, strict_};
  Rules& rules_;
  const Symbol spaces_;
  TextRules& text_;
  std::map<Goal, Symbol> values_;
  std::vector<std::pair<Shape, Symbol>> numbers_;
};

}  // namespace conclave::grammar
