#include "text/chat/deepseek_conversation.h"

#include <algorithm>
#include <functional>
#include <map>
#include <span>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"
#include "text/chat/chat_template.h"

namespace conclave::text::deepseek {
namespace {

template <typename Meaning>
using Choice = std::pair<std::string_view, Meaning>;

constexpr Choice<Speaker> kRoles[] = {
    {"system", Speaker::kSystem},       {"user", Speaker::kUser},
    {"assistant", Speaker::kAssistant}, {"tool", Speaker::kUser},
    {"developer", Speaker::kDeveloper}, {"latest_reminder", Speaker::kReminder}};

struct EffortLevel {
  std::string_view name;
  Effort effort;
  int percent;
};

constexpr EffortLevel kEfforts[] = {{"none", Effort::kLow, 50},  {"minimal", Effort::kLow, 50},
                                    {"low", Effort::kLow, 50},   {"medium", Effort::kLow, 75},
                                    {"high", Effort::kHigh, 75}, {"xhigh", Effort::kHigh, 75},
                                    {"max", Effort::kMax, 100}};
constexpr std::string_view kTasks[] = {"action", "query", "authority",
                                       "domain", "title", "read_url"};

// A value among the variables, and the path to it. An absent value is null. A read that fails gives
// a stand-in and keeps the first fault, so that callers need check only once.
class Field {
 public:
  Field(const OrderedJson& value, std::string path, absl::Status& fault)
      : value_(value), path_(std::move(path)), fault_(fault) {}

  const OrderedJson& value() const { return value_; }
  bool given() const { return !value_.is_null(); }

  Field operator[](const char* key) const {
    static const OrderedJson absent;
    if (!value_.is_object()) Refuse("an object");
    const auto found = value_.find(key);
    return {found == value_.end() ? absent : *found, path_.empty() ? key : path_ + "." + key,
            fault_};
  }

  std::vector<Field> Items() const {
    if (given() && !value_.is_array()) Refuse("a list");
    std::vector<Field> items;
    for (size_t index = 0; value_.is_array() && index < value_.size(); ++index) {
      items.emplace_back(value_[index], fmt::format("{}[{}]", path_, index), fault_);
    }
    return items;
  }

  std::string Text() const {
    if (given() && !value_.is_string()) Refuse("a string");
    return value_.is_string() ? value_.get<std::string>() : "";
  }

  bool Flag(bool otherwise) const {
    if (given() && !value_.is_boolean()) Refuse("true or false");
    return value_.is_boolean() ? value_.get<bool>() : otherwise;
  }

  // The choice whose name is this text.
  template <typename Option, size_t kCount, typename NameOf = std::identity>
  const Option& Among(const Option (&choices)[kCount], NameOf name_of = {}) const {
    const Option* found = std::ranges::find(choices, Text(), name_of);
    if (found != std::end(choices)) return *found;
    std::string names;
    for (const Option& choice : choices) {
      names += fmt::format("{}{}", names.empty() ? "one of " : ", ", std::invoke(name_of, choice));
    }
    Refuse(names);
    return choices[0];
  }

  // `part` is this value, or came out of it.
  std::string JsonOf(const OrderedJson& part) const {
    static const auto writer = *ChatTemplate::Compile("{{ value | tojson }}");
    absl::StatusOr<std::string> json = writer->Render({{"value", part}});
    fault_.Update(WithContext(json.status(), path_));
    return std::move(json).value_or("");
  }

  void Refuse(std::string_view expected) const {
    if (!fault_.ok()) return;
    const std::string found = value_.is_string()
                                  ? '"' + Printable(value_.get<std::string>(), 40) + '"'
                                  : value_.type_name();
    fault_ = InvalidArgument("{}: expected {}, found {}", path_, expected, found);
  }

 private:
  const OrderedJson& value_;
  std::string path_;
  absl::Status& fault_;
};

std::string ReadContent(const Field& content) {
  if (!content.value().is_array()) return content.Text();
  std::string text;
  std::string_view separator;
  for (const Field& part : content.Items()) {
    if (part["type"].Text() != "text") part["type"].Refuse("\"text\"");
    text.append(std::exchange(separator, "\n\n")).append(part["text"].Text());
  }
  return text;
}

// Returns the `function` of a tool, or of a call to one.
Field FunctionOf(const Field& tool) {
  Field function = tool["function"];
  if (function["name"].Text().empty()) function["name"].Refuse("a function's name");
  return function;
}

// DeepSeek's renderer gives every tool of V4.1 these three members, and no other.
OrderedJson InFixedForm(const Field& function) {
  static const OrderedJson no_parameters = {{"type", "object"},
                                            {"properties", OrderedJson::object()},
                                            {"additionalProperties", false},
                                            {"required", OrderedJson::array()}};
  const Field parameters = function["parameters"];
  return {{"name", function["name"].Text()},
          {"description", function["description"].Text()},
          {"parameters", parameters.given() ? parameters.value() : no_parameters}};
}

void AddTools(const Field& tools, Release release, Turn& turn) {
  for (const Field& tool : tools.Items()) {
    const Field function = FunctionOf(tool);
    turn.tools.push_back(
        tool.JsonOf(release == Release::kV41 ? InFixedForm(function) : function.value()));
  }
}

std::vector<Argument> ReadArguments(const Field& field) {
  absl::StatusOr<OrderedJson> object = field.value();
  if (!object->is_object()) {
    const std::string text = field.Text();
    if (text.empty()) return {};
    object = ParseOrderedJson(text);
    // Models write broken arguments at times, and the conversation must be able to go on.
    if (!object.ok() || !object->is_object()) return {{"arguments", text, true}};
  }
  std::vector<Argument> arguments;
  for (const auto& [name, value] : object->get_ref<const OrderedJson::object_t&>()) {
    arguments.push_back({name, value.is_string() ? value.get<std::string>() : field.JsonOf(value),
                         value.is_string()});
  }
  return arguments;
}

Turn ReadMessage(const Field& message, Release release) {
  const auto& [role, speaker] = message["role"].Among(kRoles, &Choice<Speaker>::first);
  Turn turn{.speaker = speaker,
            .parts = {{.text = ReadContent(message["content"]),
                       .is_tool_result = role == "tool",
                       .call_id = message["tool_call_id"].Text()}}};
  if (turn.asks() && !message["content"].given()) message["content"].Refuse("a string");
  if (message["task"].given()) turn.task = message["task"].Among(kTasks);
  if (release == Release::kV32) {
    if (speaker == Speaker::kReminder) message["role"].Refuse("a role that V3.2 has");
    if (!turn.task.empty()) message["task"].Refuse("none, since V3.2 has no tasks");
  }
  if (speaker == Speaker::kSystem || speaker == Speaker::kDeveloper) {
    AddTools(message["tools"], release, turn);
    const Field format = message["response_format"];
    if (!format.value().empty()) turn.response_format = format.JsonOf(format.value());
  } else if (speaker == Speaker::kAssistant) {
    turn.reasoning =
        message[message["reasoning"].given() ? "reasoning" : "reasoning_content"].Text();
    for (const Field& call : message["tool_calls"].Items()) {
      const Field function = FunctionOf(call);
      turn.calls.push_back(
          {call["id"].Text(), function["name"].Text(), ReadArguments(function["arguments"])});
    }
  }
  return turn;
}

void AddTurn(Turn turn, std::vector<Turn>& turns) {
  if (turn.speaker == Speaker::kUser && !turns.empty() && turns.back().speaker == Speaker::kUser &&
      turns.back().task.empty()) {
    turns.back().parts.push_back(std::move(turn.parts[0]));
    turns.back().task = std::move(turn.task);
  } else {
    turns.push_back(std::move(turn));
  }
}

// To DeepSeek a developer is one who asks. In OpenAI's API it is the system prompt, which it can be
// taken for where it comes before the user's first turn.
void JoinLeadingInstructions(std::vector<Turn>& turns) {
  const auto end = std::ranges::find_if(turns, [](const Turn& turn) {
    return (turn.speaker != Speaker::kSystem && turn.speaker != Speaker::kDeveloper) ||
           !turn.tools.empty() || !turn.response_format.empty() || !turn.task.empty();
  });
  if (end == turns.end() || end->speaker != Speaker::kUser ||
      std::none_of(turns.begin(), end, std::mem_fn(&Turn::asks))) {
    return;
  }
  turns[0].speaker = Speaker::kSystem;
  for (Turn& turn : std::span(turns.begin() + 1, end))
    turns[0].parts.push_back(std::move(turn.parts[0]));
  turns.erase(turns.begin() + 1, end);
}

// The prompt has no ids, so only its place ties a result to its call. Other parts keep theirs.
void SortToolResults(std::span<Turn> turns) {
  std::map<std::string, size_t> call_order;
  for (Turn& turn : turns) {
    if (!turn.calls.empty()) call_order.clear();
    for (size_t index = 0; index < turn.calls.size(); ++index) {
      if (!turn.calls[index].id.empty()) call_order[turn.calls[index].id] = index;
    }
    std::multimap<size_t, std::string> results;
    for (Part& part : turn.parts) {
      if (part.is_tool_result) results.emplace(call_order[part.call_id], std::move(part.text));
    }
    auto next = results.begin();
    for (Part& part : turn.parts) {
      if (part.is_tool_result) part.text = std::move((next++)->second);
    }
  }
}

void ReadEffort(const Field& effort, Conversation& conversation) {
  if (conversation.release == Release::kV41 && effort.value().is_number()) {
    if (effort.value().is_number_integer() && effort.value() >= 1 && effort.value() <= 100) {
      conversation.effort_percent = effort.value();
    } else {
      effort.Refuse("a level's name, or an integer from 1 to 100");
    }
  } else if (effort.given()) {
    const EffortLevel& level = effort.Among(kEfforts, &EffortLevel::name);
    conversation.effort = level.effort;
    conversation.effort_percent = level.percent;
  }
}

// As in vLLM, V3.2 thinks only if it is asked to, and later releases unless they are asked not to.
void ReadThinking(const Field& variables, Conversation& conversation) {
  const Field effort = variables["reasoning_effort"];
  ReadEffort(effort, conversation);
  const Field enabled = variables["enable_thinking"];
  const bool by_default = conversation.release != Release::kV32 && !enabled.given();
  const bool asked = variables["thinking"].Flag(by_default) || enabled.Flag(false);
  conversation.thinks = asked && effort.value() != "none";
  conversation.drops_earlier_reasoning = variables["drop_thinking"].Flag(true);
}

}  // namespace

absl::StatusOr<Conversation> ReadConversation(const OrderedJson& variables, Release release) {
  absl::Status fault;
  const Field root(variables, "", fault);
  Conversation conversation{.release = release,
                            .adds_generation_prompt = root["add_generation_prompt"].Flag(true)};
  ReadThinking(root, conversation);
  std::vector<Turn>& turns = conversation.turns;
  for (const Field& message : root["messages"].Items()) {
    AddTurn(ReadMessage(message, release), turns);
  }
  RETURN_IF_ERROR(fault);
  if (turns.empty()) return InvalidArgument("messages is empty");

  JoinLeadingInstructions(turns);
  if (!root["tools"].value().empty()) {
    if (turns[0].speaker != Speaker::kSystem) turns.insert(turns.begin(), Turn{Speaker::kSystem});
    AddTools(root["tools"], release, turns[0]);
  }
  RETURN_IF_ERROR(fault);
  SortToolResults(turns);
  return conversation;
}

}  // namespace conclave::text::deepseek
