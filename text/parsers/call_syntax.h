// Each dialect's markers, spelt as its chat template writes them. Both the parser and the grammar
// of a forced call are made from these.
#pragma once

#include <span>
#include <string_view>

#include "text/parsers/lookahead.h"
#include "text/parsers/output_format.h"

namespace conclave::text {

// A parameter is: key_begin KEY key_end VALUE value_end.
struct ParameterSyntax {
  std::string_view key_begin;
  std::string_view key_end;
  // If there is one, it opens a JSON value and key_end a string. Otherwise the tool's schema tells.
  std::string_view json_key_end;
  std::string_view value_end;
  // Whether a newline on each side of the value belongs to the markers.
  bool value_has_own_lines = false;
};

// These end a tool's name in one dialect or another.
inline constexpr std::string_view kNameStops = "<>\"\\`\n\r\t";

// A call is: call_begin name_prefix NAME name_end ARGUMENTS call_end. Calls stand between
// block_begin and block_end, which may be empty.
struct CallSyntax {
  Spellings block_begin;
  std::string_view list_begin;  // follows block_begin, though models leave it out
  std::string_view call_begin;
  std::string_view name_prefix;
  std::string_view id_begin;  // the name may be followed by this and an id, which carries nothing
  std::string_view name_end;
  // If a grammar is to allow more than name_end after the name, the regular expression for that.
  std::string_view name_end_pattern;
  std::string_view call_end;
  Spellings block_end;
  std::string_view separator = "\n";
  bool calls_share_block = false;
  // The call is one JSON object, so its members may come in another order than the markers say.
  bool call_is_object = false;
  // The model is known to begin a block without having closed its reasoning.
  bool block_ends_reasoning = false;
  // The name is followed by a colon and a number, which counts the conversation's calls.
  bool numbers_calls = false;
  // Besides kNameStops: the first character of what follows the name.
  std::string_view further_name_stops;
  bool has_gemma_values = false;  // in place of JSON

  std::string_view schema_style = "json";  // XGrammar's name for the form of the arguments
  ParameterSyntax parameter;               // empty if they are a JSON object

  // The calls are JSON objects in a row. A reply that starts with one needs no marker.
  bool lists_objects() const { return call_is_object && calls_share_block; }
  bool has_json_arguments() const { return parameter.key_begin.empty(); }
};

std::span<const CallSyntax> AllSyntaxes();
const CallSyntax& SyntaxOf(CallDialect dialect);

}  // namespace conclave::text
