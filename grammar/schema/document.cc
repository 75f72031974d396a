#include "grammar/schema/document.h"

#include <algorithm>
#include <charconv>
#include <cmath>

#include "base/printable.h"
#include "grammar/schema/patterns.h"
#include "grammar/schema/refusal.h"

namespace conclave::grammar {
namespace {

constexpr std::string_view kAnnotations[] = {"title",    "description", "default",
                                             "examples", "deprecated",  "$comment"};
// A longer chain is left to the solver, which also finds out if it is a loop.
constexpr int kMaxReferencesFollowed = 16;

const OrderedJson* Typed(const OrderedJson& schema, const char* name,
                         bool (OrderedJson::*has_type)() const noexcept, std::string_view type) {
  const OrderedJson* value = Keyword(schema, name);
  if (value != nullptr && !(value->*has_type)()) RefuseSchema("`{}` must be {}", name, type);
  return value;
}

const OrderedJson& OrNothing(const OrderedJson* value) {
  static const OrderedJson nothing;
  return value == nullptr ? nothing : *value;
}

// Empty unless it is a string. Under `properties`, a keyword's name is only a name.
std::string StringAt(const OrderedJson& node, const char* name) {
  const OrderedJson* value = Keyword(node, name);
  return value != nullptr && value->is_string() ? value->get<std::string>() : "";
}

std::string PercentDecoded(std::string_view text) {
  std::string decoded;
  for (size_t index = 0; index < text.size(); ++index) {
    const std::string_view digits = text.substr(index + 1, 2);
    unsigned char byte = text[index];
    if (byte == '%')
      index += std::from_chars(digits.begin(), digits.end(), byte, 16).ptr - digits.begin();
    decoded += static_cast<char>(byte);
  }
  return decoded;
}

const OrderedJson* AtPointer(const OrderedJson& root, const std::string& pointer) {
  try {
    return &root.at(OrderedJson::json_pointer(pointer));
  } catch (const OrderedJson::exception&) {
    return nullptr;
  }
}

}  // namespace

const OrderedJson* Keyword(const OrderedJson& schema, const char* name) {
  const auto found = schema.find(name);
  return found == schema.end() || found->is_null() ? nullptr : &*found;
}

const OrderedJson& ListKeyword(const OrderedJson& schema, const char* name) {
  return OrNothing(Typed(schema, name, &OrderedJson::is_array, "an array"));
}

const OrderedJson& ObjectKeyword(const OrderedJson& schema, const char* name) {
  return OrNothing(Typed(schema, name, &OrderedJson::is_object, "an object"));
}

const std::string* TextKeyword(const OrderedJson& schema, const char* name) {
  return OrNothing(Typed(schema, name, &OrderedJson::is_string, "a string"))
      .get_ptr<const std::string*>();
}

std::optional<long double> NumberKeyword(const OrderedJson& schema, const char* name) {
  const OrderedJson* value = Typed(schema, name, &OrderedJson::is_number, "a number");
  return value == nullptr ? std::nullopt : std::optional(NumberOf(*value));
}

std::optional<int64_t> CountKeyword(const OrderedJson& schema, const char* name) {
  const std::optional<long double> count = NumberKeyword(schema, name);
  if (!count) return std::nullopt;
  if (*count < 0 || *count != std::floor(*count)) RefuseSchema("`{}` must be a count", name);
  return static_cast<int64_t>(std::min<long double>(*count, kUnbounded));
}

long double NumberOf(const OrderedJson& number) { return number.get<long double>(); }

const std::string& NameIn(const OrderedJson& name, std::string_view keyword) {
  if (!name.is_string()) RefuseSchema("`{}` must list strings", keyword);
  return name.get_ref<const std::string&>();
}

const OrderedJson& PrefixOf(const OrderedJson& schema) {
  const OrderedJson& items = OrNothing(Keyword(schema, "items"));
  return items.is_array() ? items : ListKeyword(schema, "prefixItems");
}

const OrderedJson* OtherItemsOf(const OrderedJson& schema) {
  const OrderedJson* items = Keyword(schema, "items");
  return OrNothing(items).is_array() ? Keyword(schema, "additionalItems") : items;
}

SchemaDocument::SchemaDocument(const OrderedJson& root) { Index(root, &root); }

void SchemaDocument::Index(const OrderedJson& node, const OrderedJson* resource) {
  if (!node.is_structured()) return;
  const std::string id = StringAt(node, "$id");
  if (id.starts_with('#')) {
    anchors_[{resource, id.substr(1)}] = &node;
  } else if (!id.empty()) {
    resource = resources_[id.substr(0, id.find('#'))] = &node;
  }
  if (node.contains("$anchor")) anchors_[{resource, StringAt(node, "$anchor")}] = &node;
  if (node.contains("$ref")) resource_of_reference_[&node] = resource;
  for (const OrderedJson& member : node) Index(member, resource);
}

const OrderedJson* SchemaDocument::Referent(const OrderedJson& schema) const {
  const std::string* reference = TextKeyword(schema, "$ref");
  if (reference == nullptr) return nullptr;
  const size_t hash = std::min(reference->find('#'), reference->size());
  const OrderedJson* resource = resource_of_reference_.at(&schema);
  if (hash > 0) {
    const auto found = resources_.find(reference->substr(0, hash));
    if (found == resources_.end()) {
      RefuseSchema("the `$ref` {} cannot be enforced, since it names another document",
                   Printable(*reference, 100));
    }
    resource = found->second;
  }
  const std::string fragment =
      PercentDecoded(reference->substr(std::min(hash + 1, reference->size())));
  if (const OrderedJson* part = AtPointer(*resource, fragment)) return part;
  const auto anchor = anchors_.find({resource, fragment});
  if (anchor == anchors_.end()) {
    RefuseSchema("the `$ref` {} points to nothing", Printable(*reference, 100));
  }
  return anchor->second;
}

const OrderedJson& SchemaDocument::Resolved(const OrderedJson& schema) const {
  const OrderedJson* current = &schema;
  for (int count = 0; count < kMaxReferencesFollowed; ++count) {
    const OrderedJson* referent = Referent(*current);
    const auto is_present = [&](std::string_view name) { return current->contains(name); };
    if (referent == nullptr ||
        std::ranges::count_if(kAnnotations, is_present) + 1 < std::ssize(*current)) {
      break;
    }
    current = referent;
  }
  return *current;
}

const OrderedJson& SchemaDocument::SchemaOfValue(const OrderedJson& value) {
  OrderedJson& schema = schemas_of_values_[value.dump()];
  if (!schema.is_null()) return schema;
  if (value.is_object()) {
    schema = {{"type", "object"}, {"additionalProperties", false}, {kValueMark, true}};
    for (const auto& [name, member] : value.items()) {
      schema["properties"][name]["const"] = member;
      schema["required"].push_back(name);
    }
  } else if (value.is_array()) {
    schema = {{"type", "array"},
              {"minItems", value.size()},
              {"maxItems", value.size()},
              {kValueMark, true}};
    for (const OrderedJson& item : value) schema["prefixItems"].emplace_back()["const"] = item;
  } else {
    schema["const"] = value;
  }
  return schema;
}

const Automaton& SchemaDocument::Matching(const std::string& pattern) {
  if (!patterns_.contains(pattern)) patterns_[pattern] = TextsMatching(pattern);
  return patterns_[pattern];
}

const Automaton* SchemaDocument::OfFormat(const std::string& format) {
  if (!formats_.contains(format)) formats_[format] = TextsOfFormat(format);
  const std::optional<Automaton>& texts = formats_[format];
  return texts ? &*texts : nullptr;
}

}  // namespace conclave::grammar
