// Lets the Python tests drive the text library: one JSON request a line, one JSON reply a line.
#include <iostream>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "text/chat/built_in_chat.h"
#include "text/chat/chat_template.h"
#include "text/chat/typescript_tools.h"
#include "text/detokenizer.h"
#include "text/engram_tokens.h"
#include "text/parsers/output_parser.h"
#include "text/tokenizer.h"
#include "text/tokenizer_settings.h"

namespace conclave::text {
namespace {

// Reads a reply as a server would that knows only the model's template, or its folder.
absl::StatusOr<OrderedJson> ParseReply(const OrderedJson& request) {
  ASSIGN_OR_RETURN(const auto chat_template,
                   request.contains("source") ? ChatTemplate::Compile(request["source"])
                                              : FindBuiltInChat("DeepSeek V4", request["folder"]));
  ASSIGN_OR_RETURN(const OutputFormat format, ChooseOutputFormat({}, chat_template->markup()));
  if (!format.calls_tools) return NotFound("the template shows no dialect");
  std::vector<ToolSchema> schemas;
  for (const OrderedJson& tool : request["tools"]) {
    const OrderedJson& function = tool["function"];
    schemas.push_back(
        {function["name"], function.contains("parameters") ? function["parameters"].dump() : ""});
  }
  ASSIGN_OR_RETURN(const auto tools, ToolSet::Create(std::move(schemas)));
  OutputParser parser({.start = FindReplyStart(format, request["prompt"].get<std::string>()),
                       .dialect = format.dialect,
                       .tools = tools,
                       .reasoning = format.reasoning});
  ParsedOutput output;
  parser.Push(request["reply"].get<std::string>(), output);
  parser.Finish(output);
  OrderedJson calls = OrderedJson::array();
  for (const CallPiece& call : output.calls) {
    calls.push_back({{"name", call.name}, {"arguments", call.arguments}});
  }
  return OrderedJson::array({output.reasoning, output.content, calls});
}

class Probe {
 public:
  absl::StatusOr<OrderedJson> Answer(const OrderedJson& request) {
    const std::string operation = request["operation"];
    if (operation == "render") {
      ASSIGN_OR_RETURN(const auto chat_template, ChatTemplate::Compile(request["source"]));
      return chat_template->Render(request["variables"]);
    }
    if (operation == "built_in") {
      ASSIGN_OR_RETURN(const auto chat_template,
                       FindBuiltInChat(request.value("family", "DeepSeek V4"), request["folder"]));
      return chat_template->Render(request["variables"]);
    }
    if (operation == "typescript") {
      const std::optional<std::string> declared = DeclareInTypeScript(request["tools"]);
      return declared ? OrderedJson(*declared) : OrderedJson();
    }
    if (operation == "parse") return ParseReply(request);
    if (operation == "settings") {
      ASSIGN_OR_RETURN(const auto settings, ReadTokenizerSettings(request["folder"]));
      return OrderedJson::array({settings.special_tokens, settings.chat_templates});
    }
    if (operation == "load") {
      ASSIGN_OR_RETURN(tokenizer_, Tokenizer::Load(request["file"]));
      return tokenizer_->size();
    }
    if (operation == "engram") return EngramTokenMap(*tokenizer_);
    if (operation == "encode_escaped") {
      // The pieces are in turn a template's and a client's.
      std::string text;
      bool escapes = false;
      for (const std::string piece : request["pieces"]) {
        text += std::exchange(escapes, !escapes) ? tokenizer_->Escape(piece) : piece;
      }
      return tokenizer_->EncodeEscaped(text, /*add_special_tokens=*/false);
    }
    if (operation == "encode") {
      return tokenizer_->Encode(request["text"].get<std::string>(), request["add_special_tokens"]);
    }
    Detokenizer detokenizer(
        *tokenizer_, {.skip_special_tokens = request["skip_special_tokens"], .starts_text = true});
    std::vector<std::string> pieces;
    for (const int32_t token : request["ids"]) pieces.push_back(detokenizer.Push(token));
    pieces.push_back(detokenizer.Flush());
    if (operation == "stream") return pieces;
    return std::accumulate(pieces.begin(), pieces.end(), std::string());
  }

 private:
  std::unique_ptr<Tokenizer> tokenizer_;
};

}  // namespace
}  // namespace conclave::text

int main() {
  using conclave::OrderedJson;
  std::ios::sync_with_stdio(false);
  conclave::text::Probe probe;
  for (std::string line; std::getline(std::cin, line);) {
    const auto answer = probe.Answer(*conclave::ParseOrderedJson(line));
    const OrderedJson reply = answer.ok()
                                  ? OrderedJson{{"result", *answer}}
                                  : OrderedJson{{"error", conclave::Message(answer.status())}};
    std::cout << reply << std::endl;
  }
}
