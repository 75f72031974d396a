#include "frontend/http/responses_tools.h"

#include <algorithm>
#include <utility>

#include <fmt/core.h>

#include "base/printable.h"
#include "frontend/http/chat_fields.h"
#include "frontend/http/generation_fields.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

constexpr std::string_view kInputSchema =
    R"({"type":"object","properties":{"input":{"type":"string"}},"required":["input"],)"
    R"("additionalProperties":false})";

struct NameSpace {
  std::string name;
  std::string description;
};

std::string JoinedName(std::string_view name_space, std::string_view name) {
  // OpenAI's own models have all other tools in this one.
  if (name_space.empty() || name_space == "functions") return std::string(name);
  return fmt::format("{}{}{}", name_space, name_space.ends_with("__") ? "" : "__", name);
}

// Codex offers web search whatever the server, so refusing these would refuse every request.
bool IsHosted(std::string_view type, const JsonField& tool) {
  constexpr std::string_view kHosted[] = {"code_interpreter", "file_search", "image_generation",
                                          "mcp"};
  return type.starts_with("web_search") || std::ranges::count(kHosted, type) > 0 ||
         (type == kSearchToolName && tool["execution"].As<std::string>() != "client");
}

void AddToDescription(std::string_view paragraph, v1::Tool& tool) {
  if (paragraph.empty()) return;
  if (!tool.description().empty()) tool.mutable_description()->append("\n\n");
  tool.mutable_description()->append(paragraph);
}

void ReadTextFormat(const JsonField& format, v1::Tool& out) {
  out.set_parameters_json(std::string(kInputSchema));
  // Or else the model could name the parameter otherwise, and the client would get no text.
  out.set_strict(true);
  AddToDescription("Give this tool's whole text as the string `input`.", out);
  const std::string type = format["type"].As<std::string>().value_or("text");
  if (type == "text") return;
  if (type != "grammar") return format["type"].Mistyped(R"("text" or "grammar")");
  const std::string syntax = RequiredText(format["syntax"]);
  const std::string definition = RequiredText(format["definition"]);
  if (syntax == "lark") {
    out.set_input_lark(definition);
  } else if (syntax == "regex") {
    out.set_input_regex(definition);
  } else {
    format["syntax"].Mistyped(R"("lark" or "regex")");
  }
  AddToDescription(
      fmt::format("The text must match this {}:\n{}",
                  syntax == "lark" ? "Lark grammar" : "regular expression", definition),
      out);
}

// Returns the model's name for it.
std::string ReadOneTool(const JsonField& tool, std::string_view type, const NameSpace& name_space,
                        v1::Chat& chat, ClientTools& tools) {
  ClientTool client = {.name_space = name_space.name};
  if (type == "custom") {
    client.kind = ClientTool::Kind::kCustom;
  } else if (type == kSearchToolName) {
    client.kind = ClientTool::Kind::kSearch;
  } else if (type != "function") {
    tool["type"].Refuse(
        fmt::format("is \"{}\", but only function, custom, namespace and "
                    "tool_search tools are supported",
                    Printable(type, 40)));
  }
  client.name = type == kSearchToolName ? kSearchToolName : RequiredText(tool["name"]);
  std::string name = JoinedName(name_space.name, client.name);
  const auto [known, is_new] = tools.emplace(name, client);
  if (!is_new) {
    // A search may find a tool again.
    if (known->second.name == client.name && known->second.kind == client.kind) return name;
    tool["name"].Refuse(fmt::format("is {} to the model, as is another tool", Printable(name, 80)));
  }

  v1::Tool& out = *chat.add_tools();
  out.set_name(name);
  AddToDescription(name_space.description, out);
  AddToDescription(tool["description"].As<std::string>().value_or(""), out);
  if (client.kind == ClientTool::Kind::kCustom) {
    ReadTextFormat(tool["format"], out);
  } else {
    out.set_parameters_json(tool["parameters"].AsObjectText().value_or(""));
    if (const auto strict = tool["strict"].As<bool>()) out.set_strict(*strict);
  }
  return name;
}

std::string NameInChoice(const JsonField& choice) {
  const std::string type = RequiredText(choice["type"]);
  if (type == kSearchToolName) return type;
  if (type != "function" && type != "custom") {
    choice["type"].Refuse(
        fmt::format("is \"{}\", a tool that this server does not run", Printable(type, 40)));
  }
  return ModelsNameFor(choice);
}

}  // namespace

std::string ModelsNameFor(const JsonField& holder) {
  return JoinedName(holder["namespace"].As<std::string>().value_or(""),
                    RequiredText(holder["name"]));
}

std::vector<std::string> ReadResponsesTools(const JsonField& list, v1::Chat& chat,
                                            ClientTools& tools, std::vector<std::string>* kept) {
  std::vector<std::string> names;
  list.ForEachItem([&](const JsonField& tool) {
    const std::string type = RequiredText(tool["type"]);
    if (IsHosted(type, tool)) return;
    if (kept != nullptr) kept->push_back(tool.Dump());
    if (type != "namespace") return names.push_back(ReadOneTool(tool, type, {}, chat, tools));
    NameSpace name_space = {RequiredText(tool["name"]),
                            tool["description"].As<std::string>().value_or("")};
    // Each of its tools repeats it.
    if (name_space.name.size() > text::Lookahead::kMaxWordBytes) {
      return tool["name"].Refuse(fmt::format("may have {} bytes", text::Lookahead::kMaxWordBytes));
    }
    tool["tools"].Required().ForEachItem([&](const JsonField& member) {
      names.push_back(ReadOneTool(member, RequiredText(member["type"]), name_space, chat, tools));
      // The model reads it once, ahead of the first.
      name_space.description.clear();
    });
  });
  return names;
}

void ReadResponsesToolChoice(const JsonField& choice, v1::Chat& chat) {
  if (!choice.given()) return;
  if (choice.is_string()) return ReadToolMode(choice, *chat.mutable_tool_choice());
  if (choice["type"].As<std::string>() == "allowed_tools") {
    return ReadAllowedTools(choice, NameInChoice, chat);
  }
  chat.mutable_tool_choice()->set_name(NameInChoice(choice));
}

}  // namespace conclave::frontend
