// Lets the Python tests draw from a schema's masks with no model: one JSON request a line, and one
// JSON reply a line.
#include <algorithm>
#include <iostream>
#include <optional>
#include <random>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/status.h"
#include "base/unicode.h"
#include "conclave/v1/inference.pb.h"
#include "grammar/constraint.h"
#include "grammar/cursor.h"
#include "text/parsers/forced_call.h"
#include "text/parsers/output_parser.h"

namespace conclave::grammar {
namespace {

// Each byte is the token of its own value, and longer tokens follow the end token.
constexpr int32_t kEnd = 256;
constexpr int kMaxTokens = 600;

const std::vector<std::string>& Vocabulary() {
  static const std::vector<std::string> vocabulary = [] {
    std::vector<std::string> tokens(kEnd + 1);
    for (int byte = 1; byte < kEnd; ++byte) tokens[byte] = {static_cast<char>(byte)};
    tokens.insert(tokens.end(), {"\"",
                                 "\"",
                                 "\"",
                                 "\",",
                                 "\":",
                                 "\"}",
                                 "a\"",
                                 "}",
                                 "]",
                                 "ab",
                                 "abc",
                                 "12",
                                 "é",
                                 "🙂",
                                 "\\n",
                                 "\\\"",
                                 "\\",
                                 "null",
                                 "true",
                                 "[1]",
                                 "{}",
                                 "\n</parameter>",
                                 "</parameter>",
                                 "</arg_value>",
                                 "</arg_key>",
                                 "</｜DSML｜parameter>",
                                 ">",
                                 "<|\"|>",
                                 "<|\"|>",
                                 "</function>",
                                 "</tool_call>",
                                 "</｜DSML｜invoke>"});
    return tokens;
  }();
  return vocabulary;
}

GrammarCursor Start(const CompiledGrammar& grammar) {
  return {grammar, {.end_tokens = {kEnd}, .stop_tokens = {kEnd}}};
}

bool Permits(const GrammarCursor& cursor, int32_t token) {
  return (cursor.mask(0)[token / 32] >> token % 32 & 1) != 0;
}

// The longer tokens are the likeliest, since they close what is open.
double WeightOf(int32_t token) {
  if (token >= kEnd) return 6;
  return token >= 128 || token <= ' ' ? 0.1 : 1;
}

// Nothing if it does not end in time, or fails a late check.
absl::StatusOr<std::optional<std::string>> Draw(const CompiledGrammar& grammar,
                                                std::mt19937& random) {
  GrammarCursor cursor = Start(grammar);
  std::string text;
  std::vector<int32_t> last;
  for (int count = 0; count < kMaxTokens; ++count) {
    const absl::Status status = cursor.Advance(last, {});
    if (Message(status).starts_with("the model")) break;
    RETURN_IF_ERROR(status);
    std::vector<double> weights(Vocabulary().size());
    for (int32_t token = 0; token < std::ssize(weights); ++token) {
      if (Permits(cursor, token)) weights[token] = WeightOf(token);
    }
    last = {std::discrete_distribution<int32_t>(weights.begin(), weights.end())(random)};
    if (last[0] == kEnd) return text;
    text += Vocabulary()[last[0]];
  }
  return std::nullopt;
}

bool Allows(const CompiledGrammar& grammar, const std::string& text) {
  GrammarCursor cursor = Start(grammar);
  std::vector<int32_t> tokens;
  for (const unsigned char byte : text) tokens.push_back(byte);
  return cursor.Advance(tokens, {}).ok() && Permits(cursor, kEnd);
}

// The arguments of the one call that the text must be.
absl::StatusOr<std::string> ReadCall(const text::OutputParser::Options& parsing,
                                     const std::string& text) {
  text::OutputParser parser(parsing);
  text::ParsedOutput output;
  parser.Push(text, output);
  parser.Finish(output);
  if (output.calls.size() != 1 || !output.content.empty() || parser.has_broken_call()) {
    return Internal("this is not one whole call: {}", text);
  }
  return output.calls[0].arguments;
}

// With a `dialect`, the schema is a tool's, and the values are the arguments of forced calls.
absl::StatusOr<Json> Answer(const Json& request) {
  v1::Constraint constraint;
  constraint.set_json_schema(request["schema"].get<std::string>());
  text::OutputParser::Options parsing{.follows_grammar = true};
  if (request.contains("dialect")) {
    parsing.dialect = request["dialect"];
    ASSIGN_OR_RETURN(parsing.tools,
                     text::ToolSet::Create({{"f", request["schema"], request["strict"]}}));
    ASSIGN_OR_RETURN(*constraint.mutable_structural_tag(),
                     text::ForcedCallTag(*parsing.tools, {parsing.dialect, "f"}));
  }
  const absl::StatusOr<std::string> source = GrammarSource(constraint);
  if (!source.ok()) return Json{{"refusal", Message(source.status())}};
  ASSIGN_OR_RETURN(const CompiledGrammar grammar,
                   GrammarCompiler(Vocabulary()).Compile(*source, nullptr));

  Json reply = {{"values", Json::array()}, {"allowed", Json::array()}};
  for (const Json& text : request["texts"]) reply["allowed"].push_back(Allows(grammar, text));
  std::mt19937 random(request["seed"].get<uint32_t>());
  for (int count = request["count"]; count > 0; --count) {
    ASSIGN_OR_RETURN(std::optional<std::string> text, Draw(grammar, random));
    if (!text) continue;
    if (!IsUtf8(*text)) return Internal("this is not UTF-8: {}", *text);
    if (parsing.tools) {
      ASSIGN_OR_RETURN(text, ReadCall(parsing, *text));
    }
    reply["values"].push_back(*text);
  }
  return reply;
}

}  // namespace
}  // namespace conclave::grammar

int main(int argc, char** argv) {
  conclave::grammar::ConvertConstraintsIfAsked(argc, argv);
  using conclave::Json;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<Json> answer = conclave::grammar::Answer(Json::parse(line));
    const Json reply = answer.ok() ? *answer : Json{{"error", conclave::Message(answer.status())}};
    std::cout << reply.dump(-1, ' ', false, Json::error_handler_t::replace) << std::endl;
  }
}
