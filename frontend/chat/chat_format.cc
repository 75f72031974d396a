#include "frontend/chat/chat_format.h"

#include <bitset>
#include <initializer_list>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/status.h"
#include "frontend/chat/stand_in.h"
#include "text/chat/built_in_chat.h"

namespace conclave::frontend {
namespace {

// A trial is tiny, and a template that never ends must not hold up the start once for each.
constexpr text::TemplateLimits kTrialLimits = {.steps = 1'000'000, .bytes = 64 << 20};

constexpr const char* kCallId = "call_0123456789";

v1::ChatMessage Saying(const std::string& role) {
  v1::ChatMessage message;
  message.set_role(role);
  message.set_content("text");
  if (role == "tool") message.set_tool_call_id(kCallId);
  return message;
}

v1::ChatMessage Calling(const char* arguments) {
  v1::ChatMessage message;
  message.set_role("assistant");
  v1::ToolCall& call = *message.add_tool_calls();
  call.set_id(kCallId);
  call.set_arguments(arguments);
  return message;
}

v1::Chat ChatOf(std::initializer_list<v1::ChatMessage> messages) {
  v1::Chat chat;
  for (const v1::ChatMessage& message : messages) *chat.add_messages() = message;
  return chat;
}

// The shortest usual conversation that has the message.
v1::Chat ChatAround(const v1::ChatMessage& message) {
  const v1::ChatMessage user = Saying("user");
  if (message.role() == "user") return ChatOf({message});
  if (message.role() == "assistant") return ChatOf({user, message, user});
  if (message.role() == "tool") return ChatOf({user, Calling(""), message});
  return ChatOf({message, user});
}

class Trials {
 public:
  Trials(const text::ChatTemplate& chat_template, const OrderedJson& variables)
      : template_(chat_template), variables_(variables) {}

  // Each trial uses what the earlier ones found.
  TemplateShapes Learn(bool may_know_developer) {
    const std::optional<text::CallDialect> dialect = text::DialectShownBy(template_.markup());
    shapes_.escapes_text = dialect == text::CallDialect::kDeepSeekV41;
    shapes_.is_harmony = dialect == text::CallDialect::kHarmony;
    shapes_.is_kimi = dialect == text::CallDialect::kKimiK2;
    shapes_.reads_typescript_tools =
        template_.markup().find("tools_ts_str") != std::string_view::npos;
    LearnContent("user");
    LearnContent("assistant");
    LearnCalls();
    LearnContent("tool");
    LearnContent("system");
    if (may_know_developer) {
      shapes_.knows_developer = true;
      shapes_.knows_developer = LearnContent("developer");
    }
    shapes_.insists_on_turns = !Shows(ChatOf({Saying("user"), Saying("user")}));
    shapes_.misplaces_late_system = MisplacesLateSystem();
    v1::Chat with_tool = ChatAround(Saying("user"));
    v1::Tool& tool = *with_tool.add_tools();
    tool.set_description("");
    tool.set_parameters_json("{}");
    shapes_.shows_tools = Shows(with_tool, /*refuses_python=*/false);
    return shapes_;
  }

 private:
  absl::StatusOr<std::string> Render(const v1::Chat& chat) const {
    OrderedJson variables = variables_;
    variables.update(Arrange(chat, shapes_, {}, {}).value());
    return template_.Render(variables);
  }

  bool MisplacesLateSystem() const {
    v1::Chat chat = ChatOf({Saying("user"), Saying("system"), Saying("assistant"), Saying("user")});
    chat.mutable_messages(0)->set_content("EARLIER");
    chat.mutable_messages(1)->set_content("LATER");
    const std::string prompt = Render(chat).value_or("");
    return prompt.find("LATER") < prompt.find("EARLIER") ||
           prompt.find("EARLIERLATER") != std::string::npos;
  }

  bool Shows(const v1::Chat& chat, bool refuses_python = true) const {
    const StandIn stand_in(chat);
    const absl::StatusOr<std::string> prompt = Render(stand_in.chat());
    if (!prompt.ok() || stand_in.FirstLost(*prompt)) return false;
    // A template that expects a string prints a list of parts, or a dict, as it is.
    const auto has = [&](const char* text) { return prompt->find(text) != std::string::npos; };
    return !refuses_python ||
           !(has("'type': 'text'") || has(R"("type": "text")") || has("{'key': "));
  }

  // Returns whether the role is shown at all.
  bool LearnContent(const std::string& role) {
    ContentShape& shape = shapes_.content[role];
    v1::ChatMessage message = Saying(role);
    if (!Shows(ChatAround(message))) {
      shape.takes_string = false;
      if (!Shows(ChatAround(message))) {
        shape = {};
        return false;
      }
    }
    message.clear_content();
    message.add_content_parts("first");
    message.add_content_parts("second");
    shape.takes_many_parts = true;
    shape.takes_many_parts = Shows(ChatAround(message));
    return true;
  }

  // A template that shows only a call's name still serves for calls without arguments.
  void LearnCalls() {
    for (const char* arguments : {R"({"key": 1})", ""}) {
      v1::ChatMessage result = Saying("tool");
      result.clear_content();
      const v1::Chat chat = ChatOf({Saying("user"), Calling(arguments), result});
      for (unsigned variant = 0; variant < 8; ++variant) {
        SetCallShapes(variant);
        if (Shows(chat)) return;
      }
    }
    SetCallShapes(0);
  }

  void SetCallShapes(std::bitset<3> variant) {
    shapes_.arguments_as_string = variant[0];
    shapes_.null_content_with_calls = variant[1];
    shapes_.short_call_ids = variant[2];
  }

  const text::ChatTemplate& template_;
  const OrderedJson& variables_;
  TemplateShapes shapes_;
};

}  // namespace

absl::StatusOr<ChatFormat> ChatFormat::Compile(const std::string& source,
                                               const OrderedJson& variables) {
  ChatFormat format{.source = source};
  ASSIGN_OR_RETURN(format.chat_template, text::ChatTemplate::Compile(source));
  ASSIGN_OR_RETURN(const auto limited, text::ChatTemplate::Compile(source, kTrialLimits));
  // Many templates print any role, though their models have never seen this one.
  format.shapes = Trials(*limited, variables).Learn(source.find("developer") != std::string::npos);
  return format;
}

absl::StatusOr<ChatFormat> ChatFormat::BuiltIn(std::string_view family,
                                               const std::filesystem::path& folder,
                                               const OrderedJson& variables) {
  ChatFormat format;
  ASSIGN_OR_RETURN(format.chat_template, text::FindBuiltInChat(family, folder));
  format.shapes = Trials(*format.chat_template, variables).Learn(/*may_know_developer=*/true);
  return format;
}

}  // namespace conclave::frontend
