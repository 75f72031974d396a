#include "frontend/http/responses_request.h"

#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <absl/strings/str_join.h>

#include "base/printable.h"
#include "base/status.h"
#include "frontend/http/chat_fields.h"
#include "frontend/http/constraint_fields.h"
#include "frontend/http/generation_fields.h"
#include "frontend/http/responses_tools.h"
#include "frontend/http/responses_writer.h"
#include "frontend/http/unimplemented_fields.h"
#include "net/client_limits.h"
#include "text/parsers/tool_set.h"

namespace conclave::frontend {
namespace {

constexpr std::string_view kNeedsStorage =
    "needs storage, and this server stores nothing: send the whole conversation as `input`";

// One reply of the model is several items in a row: reasoning, text and calls.
class InputReader {
 public:
  InputReader(v1::Chat& chat, ClientTools& tools) : chat_(chat), tools_(tools) {}

  void Read(const JsonField& item) {
    const bool is_reference = !item["role"].given() && item["id"].given();
    const std::string type =
        item["type"].As<std::string>().value_or(is_reference ? "item_reference" : "message");
    if (type == "message") {
      const std::string role = RequiredText(item["role"]);
      if (!item["role"].IsAbsentOrAmong(R"(["user", "assistant", "system", "developer"])")) {
        item["role"].Mistyped(R"("user", "assistant", "system" or "developer")");
      }
      ReadTexts(item["content"].Required(), role == "assistant" ? Assistant() : Add(role));
    } else if (type == "agent_message") {
      ReadTexts(item["content"].Required(), Add("user"));
    } else if (type == "reasoning") {
      ReadReasoning(item);
    } else if (type == "function_call" || type == "custom_tool_call" ||
               type == "tool_search_call") {
      ReadCall(type, item);
    } else if (type == "function_call_output" || type == "custom_tool_call_output") {
      ReadTexts(item["output"].Required(), AddResult(item));
    } else if (type == "tool_search_output") {
      const std::vector<std::string> found = ReadResponsesTools(item["tools"], chat_, tools_);
      AddResult(item).set_content(found.empty()
                                      ? "No tools were found."
                                      : "You can now call: " + absl::StrJoin(found, ", "));
    } else if (type == "additional_tools") {
      ReadResponsesTools(item["tools"].Required(), chat_, tools_);
    } else if (type == "web_search_call") {
      // Another server ran it, and kept what it found.
    } else if (type == "item_reference") {
      item.Refuse(fmt::format("is an item_reference, which {}", kNeedsStorage));
    } else {
      item["type"].Refuse(fmt::format("is \"{}\", which is not supported", Printable(type, 40)));
    }
  }

  v1::ChatMessage& Add(const std::string& role) {
    v1::ChatMessage& message = *chat_.add_messages();
    message.set_role(role);
    return message;
  }

 private:
  static void ReadTexts(const JsonField& content, v1::ChatMessage& out) {
    if (!content.is_list()) return out.add_content_parts(RequiredText(content));
    content.ForEachItem([&](const JsonField& part) {
      if (out.role() == "tool" && !part.is_string()) {
        const std::optional<std::string> type = part["type"].As<std::string>();
        if (type == "input_image" || type == "input_file")
          return out.add_content_parts(kUnreadableResult);
      }
      ReadContentPart(part, out);
    });
  }

  v1::ChatMessage& Assistant() {
    auto& messages = *chat_.mutable_messages();
    const bool goes_on = !messages.empty() && messages.rbegin()->role() == "assistant";
    return goes_on ? *messages.rbegin() : Add("assistant");
  }

  v1::ChatMessage& AddResult(const JsonField& item) {
    v1::ChatMessage& result = Add("tool");
    result.set_tool_call_id(RequiredText(item["call_id"]));
    return result;
  }

  // Clients keep different members of the item. One that only OpenAI can read gives nothing.
  void ReadReasoning(const JsonField& item) {
    const auto texts_of = [](const JsonField& parts) {
      std::vector<std::string> texts;
      parts.ForEachItem(
          [&](const JsonField& part) { texts.push_back(RequiredText(part["text"])); });
      return absl::StrJoin(texts, "\n");
    };
    std::string text = texts_of(item["content"]);
    if (text.empty()) {
      text = UnpackReasoning(item["encrypted_content"].As<std::string>().value_or("")).value_or("");
    }
    if (text.empty()) text = texts_of(item["summary"]);
    if (!text.empty()) AddReasoning(text, Assistant());
  }

  void ReadCall(std::string_view type, const JsonField& item) {
    v1::ToolCall& call = *Assistant().add_tool_calls();
    call.set_id(RequiredText(item["call_id"]));
    call.set_name(type == "tool_search_call" ? kSearchToolName : ModelsNameFor(item));
    if (type != "custom_tool_call") {
      return call.set_arguments(item["arguments"].AsJsonText().value_or(""));
    }
    // Spaced as the grammar has the model write it, so that the next turn finds it cached.
    call.set_arguments(fmt::format(R"({{"{}": {}}})", text::kInputParameter,
                                   JsonWriter().Value(RequiredText(item["input"])).Take()));
  }

  v1::Chat& chat_;
  ClientTools& tools_;
};

void RefuseWhatIsNotServed(const JsonField& body) {
  for (const char* name : {"previous_response_id", "conversation", "prompt"}) {
    if (!body[name].IsAbsentOrAmong(R"([""])")) body[name].Refuse(kNeedsStorage);
  }
  if (body["background"].As<bool>() == true) body["background"].Refuse(kNeedsStorage);
  if (!body["truncation"].IsAbsentOrAmong(R"(["disabled"])")) {
    body["truncation"].Refuse("is not supported, except as \"disabled\"");
  }
  for (const char* name : {"context_management", "moderation", "previous_input_messages"}) {
    if (!body[name].IsAbsentOrAmong("[[]]")) body[name].Refuse("is not supported");
  }
  for (const char* name : {"messages", "response_format"}) {
    if (body[name].given()) body[name].Refuse("is for chat: this route has `input` and `text`");
  }
  RefuseUnimplemented(body, /*except=*/"instructions");
  RefuseChoicesAndScores(body);
}

// A summary is for models whose reasoning is hidden, and ours is returned whole.
Thinking ReadResponsesThinking(const JsonField& body) {
  Thinking thinking = {.effort = body["reasoning"]["effort"].As<std::string>(),
                       .is_included = body["include_reasoning"].As<bool>().value_or(true)};
  if (thinking.effort) thinking.is_on = *thinking.effort != "none";
  return thinking;
}

bool IncludesPackedReasoning(const JsonField& include) {
  bool includes = false;
  include.ForEachItem([&](const JsonField& item) {
    const std::string what = RequiredText(item);
    includes |= what == "reasoning.encrypted_content";
    if (what == "message.output_text.logprobs")
      item.Refuse("asks for logprobs, which only chat has");
  });
  return includes;
}

// The members in which a response repeats its request, without the braces. They show what was
// used, where that differs.
std::string EchoOf(const JsonField& body, const std::vector<std::string>& tools) {
  JsonWriter json;
  for (const char* name : {"instructions", "max_output_tokens", "metadata", "prompt_cache_key",
                           "temperature", "top_p", "user"}) {
    json.Key(name).Literal(body[name].Dump());
  }
  json.Field("parallel_tool_calls", body["parallel_tool_calls"].As<bool>().value_or(true));
  json.Key("reasoning").BeginObject().Key("effort").Literal(body["reasoning"]["effort"].Dump());
  json.Field("summary", nullptr).EndObject();
  const JsonField format = body["text"]["format"];
  json.Key("text").BeginObject().Field("verbosity", "medium");
  json.Key("format").Literal(format.given() ? format.Dump() : R"({"type":"text"})").EndObject();
  const JsonField choice = body["tool_choice"];
  json.Key("tool_choice").Literal(choice.given() ? choice.Dump() : R"("auto")");
  json.Key("tools").BeginList();
  for (const std::string& tool : tools) json.Literal(tool);
  json.EndList().Field("background", false).Field("previous_response_id", nullptr);
  return json.Field("store", false).Field("truncation", "disabled").Take();
}

}  // namespace

absl::StatusOr<HttpGeneration> ParseResponsesRequest(std::string_view body,
                                                     const CallContext& context) {
  HttpGeneration parsed;
  v1::GenerateRequest& request = parsed.request;
  ResponsesWriter::Options options = {.model_name = context.model_name};
  RETURN_IF_ERROR(JsonField::Read(body, [&](const JsonField& fields) {
    RefuseWhatIsNotServed(fields);
    ReadGenerationFields(fields, "resp_", context.request_id, request);
    *request.mutable_constraint() = ReadConstraint(fields, fields["text"]["format"]);
    parsed.stream = fields["stream"].As<bool>().value_or(false);

    v1::Chat& chat = *request.mutable_chat();
    chat.set_adapt_roles(true);
    std::vector<std::string> kept_tools;
    ReadResponsesTools(fields["tools"], chat, options.tools, &kept_tools);
    InputReader reader(chat, options.tools);
    if (std::string text = fields["instructions"].As<std::string>().value_or(""); !text.empty()) {
      reader.Add("system").set_content(std::move(text));
    }
    if (const JsonField input = fields["input"].Required(); input.is_string()) {
      reader.Add("user").set_content(RequiredText(input));
    } else {
      input.ForEachItem([&](const JsonField& item) { reader.Read(item); });
      if (chat.messages().empty()) input.Refuse("is empty");
    }
    ReadResponsesToolChoice(fields["tool_choice"], chat);
    chat.set_parallel_tool_calls(fields["parallel_tool_calls"].As<bool>().value_or(true));
    SetThinking(fields, ReadResponsesThinking(fields), chat);
    options.packs_reasoning = IncludesPackedReasoning(fields["include"]);
    options.echo = EchoOf(fields, kept_tools);
  }));
  options.id = request.request_id();
  parsed.writer_bytes = options.echo.size() + options.tools.size() * net::kBytesOfAnItem;
  parsed.writer = std::make_unique<ResponsesWriter>(std::move(options));
  return parsed;
}

}  // namespace conclave::frontend
