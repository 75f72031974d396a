#include "frontend/requests/reply_form.h"

#include <algorithm>
#include <functional>
#include <utility>
#include <vector>

#include "frontend/api/field_error.h"
#include "frontend/chat/arrangement.h"
#include "grammar/constraint.h"
#include "net/detour.h"
#include "text/parsers/call_syntax.h"
#include "text/parsers/forced_call.h"

namespace conclave::frontend {
namespace {

bool HasConstraint(const v1::GenerateRequest& request) {
  return request.constraint().kind_case() != v1::Constraint::KIND_NOT_SET;
}

bool ForcesCall(const v1::ToolChoice& choice) {
  return choice.has_name() || choice.mode() == v1::ToolChoice::MODE_REQUIRED;
}

bool WantsJson(const v1::GenerateRequest& request) {
  return request.constraint().has_json_schema() || request.constraint().has_json_object();
}

bool IsStrict(const v1::Tool& tool) {
  return tool.strict() || tool.input_grammar_case() != v1::Tool::INPUT_GRAMMAR_NOT_SET;
}

text::ToolSchema SchemaOf(const v1::Tool& tool) {
  text::ToolSchema schema = {tool.name(), tool.parameters_json(), IsStrict(tool)};
  if (tool.has_input_lark()) schema.input_grammar = {"lark", tool.input_lark()};
  if (tool.has_input_regex()) schema.input_grammar = {"regex", tool.input_regex()};
  return schema;
}

// Whether the model is free to call tools, of which some are strict.
bool MayCallStrictTool(const v1::Chat& chat) {
  return !ForcesCall(chat.tool_choice()) &&
         chat.tool_choice().mode() == v1::ToolChoice::MODE_AUTO &&
         std::ranges::any_of(chat.tools(), IsStrict);
}

absl::Status CheckToolChoice(const v1::GenerateRequest& request, const text::OutputFormat& format) {
  const v1::Chat& chat = request.chat();
  const v1::ToolChoice& choice = chat.tool_choice();
  if (!v1::ToolChoice::Mode_IsValid(choice.mode())) {
    return BadField("tool_choice", "has the unknown mode {}", static_cast<int>(choice.mode()));
  }
  if (ForcesCall(choice)) {
    if (chat.tools().empty()) return BadField("tool_choice", "needs tools");
    if (choice.has_name() && choice.name().empty()) return BadField("tool_choice", "has no name");
    // A schema is for the answer, which a later turn gives.
    if (HasConstraint(request) && !WantsJson(request)) {
      return BadField("tool_choice", "cannot force a call while the output has another constraint");
    }
  } else if (choice.mode() == v1::ToolChoice::MODE_AUTO && !chat.tools().empty() &&
             !format.calls_tools) {
    return BadField("tool_choice",
                    "cannot be \"auto\", since the server has no parser for this model's calls. "
                    "Name a tool, use \"required\", or start the server with --tool-call-parser");
  } else if (MayCallStrictTool(chat) && HasConstraint(request) && !WantsJson(request)) {
    return BadField("tools",
                    "cannot be `strict` while the output has a constraint that is not JSON, "
                    "since that constraint covers the calls too");
  }
  return absl::OkStatus();
}

absl::StatusOr<text::OutputParser::Options> ChooseParsing(const v1::Chat& chat,
                                                          const text::OutputFormat& format,
                                                          std::string_view prompt) {
  std::string continued;
  if (chat.continue_final_message()) continued = TextOf(*chat.messages().rbegin());
  text::OutputParser::Options options{
      .start = text::FindReplyStart(format, prompt, continued),
      .dialect = format.dialect,
      .parallel_calls = !chat.has_parallel_tool_calls() || chat.parallel_tool_calls(),
      .reasoning = format.reasoning};
  if (chat.tools().empty()) return options;

  std::vector<text::ToolSchema> schemas;
  for (const v1::Tool& tool : chat.tools()) schemas.push_back(SchemaOf(tool));
  const auto tools = text::ToolSet::Create(std::move(schemas));
  RETURN_IF_ERROR(Blaming("tools", tools.status()));
  if (chat.tool_choice().mode() != v1::ToolChoice::MODE_NONE) options.tools = *tools;
  return options;
}

absl::StatusOr<std::string> SourceOf(const v1::Constraint& constraint,
                                     const grammar::Surroundings& surroundings) {
  if (auto known = grammar::KnownGrammarSource(constraint, surroundings)) return *std::move(known);
  return net::Detour::Take(constraint.ByteSizeLong() + surroundings.alternative.size(),
                           std::bind_front(grammar::GrammarSource, constraint, surroundings));
}

absl::Status SetGrammar(const v1::Constraint& constraint, const grammar::Surroundings& surroundings,
                        const ServedModel& model, control::Decoding& decoding) {
  control::Grammar& grammar = *decoding.mutable_grammar();
  ASSIGN_OR_RETURN(*grammar.mutable_source(), SourceOf(constraint, surroundings));
  grammar.mutable_end_tokens()->Add(model.end_tokens.begin(), model.end_tokens.end());
  return absl::OkStatus();
}

text::ForcedCall CallFor(const text::OutputParser::Options& parsing, const std::string& name = "") {
  return {.dialect = parsing.dialect,
          .name = name,
          .parallel = parsing.parallel_calls,
          .start = parsing.start,
          .reasoning = parsing.reasoning};
}

absl::Status ConstrainCalls(const v1::ToolChoice& wanted,
                            const text::OutputParser::Options& parsing, const ServedModel& model,
                            control::Decoding& decoding) {
  const absl::StatusOr<std::string> tag =
      ForcesCall(wanted) ? text::ForcedCallTag(*parsing.tools, CallFor(parsing, wanted.name()))
                         : text::StrictCallsTag(*parsing.tools, CallFor(parsing));
  RETURN_IF_ERROR(Blaming(ForcesCall(wanted) ? "tool_choice" : "tools", tag.status()));
  v1::Constraint constraint;
  constraint.set_structural_tag(*tag);
  return Blaming("tools", WithContext(SetGrammar(constraint, {}, model, decoding), "tools"));
}

absl::Status AllowCallsOrJson(const v1::Constraint& json,
                              const text::OutputParser::Options& parsing, const ServedModel& model,
                              control::Decoding& decoding) {
  const absl::StatusOr<std::string> calls = text::ForcedCallTag(*parsing.tools, CallFor(parsing));
  RETURN_IF_ERROR(Blaming("tools", calls.status()));
  const grammar::Surroundings surroundings{
      text::ReasoningTag(CallFor(parsing), /*reads_calls=*/true), *calls};
  return WithContext(SetGrammar(json, surroundings, model, decoding),
                     "response_format, with calls of the tools as its alternative");
}

absl::Status ConstrainAnswer(const v1::Constraint& constraint,
                             const text::OutputParser::Options& parsing, const ServedModel& model,
                             control::Decoding& decoding) {
  const bool reads_calls = parsing.tools != nullptr;
  const bool may_call_early = reads_calls && text::SyntaxOf(parsing.dialect).block_ends_reasoning;
  if (parsing.start != text::ReplyStart::kReasoning || may_call_early ||
      parsing.dialect == text::CallDialect::kHarmony) {
    return SetGrammar(constraint, {text::ReasoningTag(CallFor(parsing), reads_calls)}, model,
                      decoding);
  }
  // Only its marker can end the reasoning, so until then the grammar need not be followed.
  ASSIGN_OR_RETURN(const std::vector<int32_t> end,
                   model.tokenizer->Encode(parsing.reasoning.end, /*add_special_tokens=*/false));
  decoding.mutable_grammar()->mutable_begins_after()->Add(end.begin(), end.end());
  return SetGrammar(constraint, {}, model, decoding);
}

}  // namespace

bool NeedsGrammar(const v1::GenerateRequest& request) {
  return HasConstraint(request) || ForcesCall(request.chat().tool_choice()) ||
         MayCallStrictTool(request.chat());
}

absl::Status SetReplyForm(const v1::GenerateRequest& request, const ServedModel& model,
                          std::string_view chat_prompt, Choice& choice) {
  const v1::Chat& chat = request.chat();
  text::OutputParser::Options parsing;
  if (request.has_chat()) {
    RETURN_IF_ERROR(CheckToolChoice(request, model.output_format));
    ASSIGN_OR_RETURN(parsing, ChooseParsing(chat, model.output_format, chat_prompt));
  }
  parsing.follows_grammar = ForcesCall(chat.tool_choice()) || WantsJson(request);
  // A constraint may ask for the blank lines.
  parsing.follows_marker = model.output_format.reasons &&
                           chat_prompt.ends_with(parsing.reasoning.end) && !HasConstraint(request);
  const bool reads_markers = parsing.tools || parsing.start != text::ReplyStart::kContent ||
                             parsing.dialect == text::CallDialect::kHarmony;
  if (reads_markers || parsing.follows_marker) choice.parsing = parsing;
  if (reads_markers) {
    choice.text.kept_tokens = model.marker_tokens;
    choice.include_reasoning = !chat.has_include_reasoning() || chat.include_reasoning();
    if (chat.tool_choice().has_name()) choice.finish_after_calls = v1::FINISH_REASON_STOP;
  }
  if (ForcesCall(chat.tool_choice()) || (NeedsGrammar(request) && !HasConstraint(request))) {
    return ConstrainCalls(chat.tool_choice(), parsing, model, choice.decoding);
  }
  if (!HasConstraint(request)) return absl::OkStatus();
  // To a grammar these are text, so leaving them out could break the match.
  choice.text.kept_tokens = model.marker_tokens;
  if (parsing.tools && WantsJson(request)) {
    return AllowCallsOrJson(request.constraint(), parsing, model, choice.decoding);
  }
  return Blaming("response_format",
                 ConstrainAnswer(request.constraint(), parsing, model, choice.decoding));
}

}  // namespace conclave::frontend
