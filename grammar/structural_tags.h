// Prepares the structural tags that XGrammar reads.
#pragma once

#include <string>
#include <string_view>

#include <absl/status/statusor.h>

namespace conclave::grammar {

// The longest run of whitespace between two tokens of JSON. It suits a line break and seven levels
// of indentation.
inline constexpr int kMaxWhitespace = 30;

// Replaces each JSON Schema in the tag with its grammar, and translates the older form that has
// `structures`. A format of the type `calls`, which ForcedCallTag writes, is replaced too: its
// `calls` have the fields of CallSchema, and it may have CallsGrammar's `after_head`. So is one
// with a `text_grammar`, a `syntax` of lark or regex, the `tool` that it is for, and `in_json`.
absl::StatusOr<std::string> PrepareStructuralTag(std::string_view tag);

// The EBNF of a JSON Schema on its own.
absl::StatusOr<std::string> PrepareSchema(std::string_view schema);

}  // namespace conclave::grammar
