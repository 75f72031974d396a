#include "cli/bench/conversations.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include <absl/strings/str_split.h>
#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/printable.h"
#include "base/status.h"
#include "cli/bench/openai_protocol.h"

namespace conclave::cli {
namespace {

bool IsMessage(const OrderedJson& value) {
  return value.contains("role") || value.contains("from");
}

OrderedJson FromShareGpt(const OrderedJson& message) {
  static const std::map<OrderedJson, std::string> roles = {
      {"human", "user"}, {"gpt", "assistant"}, {"chatgpt", "assistant"}};
  const auto known = roles.find(message["from"]);
  return {{"role", known != roles.end() ? OrderedJson(known->second) : message["from"]},
          {"content", message.value("value", OrderedJson())}};
}

absl::StatusOr<Conversation> ToConversation(OrderedJson given) {
  if (given.is_array()) given = {{"messages", std::move(given)}};
  if (given.contains("conversations")) given = {{"messages", std::move(given["conversations"])}};
  if (!given.contains("messages") || !given["messages"].is_array()) {
    return InvalidArgument("expected a list of messages, or an object with one as `messages`");
  }
  Conversation conversation;
  OrderedJson& messages = given["messages"];
  bool awaits_reply = false;
  for (size_t index = 0; index < messages.size(); ++index) {
    OrderedJson& message = messages[index];
    if (message.contains("from")) message = FromShareGpt(message);
    if (!message.contains("role") || !message["role"].is_string()) {
      return InvalidArgument("messages[{}] has no role", index);
    }
    const bool is_reply = message["role"] == "assistant";
    if (std::exchange(awaits_reply, !is_reply) && is_reply)
      conversation.prompt_sizes.push_back(index);
  }
  if (awaits_reply) conversation.prompt_sizes.push_back(messages.size());
  conversation.request = std::make_shared<const OrderedJson>(std::move(given));
  return conversation;
}

absl::StatusOr<std::vector<Conversation>> ParseConversations(const std::string& text) {
  std::vector<Conversation> all;
  const auto add = [&](absl::StatusOr<OrderedJson> json, const std::string& place) -> absl::Status {
    RETURN_IF_ERROR(WithContext(json.status(), place));
    absl::StatusOr<Conversation> conversation = ToConversation(*std::move(json));
    RETURN_IF_ERROR(WithContext(conversation.status(), place));
    // Collections of real chats have some with nothing to answer.
    if (!conversation->prompt_sizes.empty()) all.push_back(*std::move(conversation));
    return absl::OkStatus();
  };
  absl::StatusOr<OrderedJson> whole = ParseOrderedJson(text);
  if (whole.ok()) {
    const bool is_list = whole->is_array() && (whole->empty() || !IsMessage(whole->front()));
    OrderedJson items = is_list ? *std::move(whole) : OrderedJson::array({*std::move(whole)});
    for (size_t index = 0; index < items.size(); ++index) {
      RETURN_IF_ERROR(add(std::move(items[index]), fmt::format("conversation {}", index + 1)));
    }
    return all;
  }
  bool has_lines = false;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    if (line.find_first_not_of(" \t\r") == absl::string_view::npos) continue;
    absl::StatusOr<OrderedJson> json = ParseOrderedJson({line.data(), line.size()});
    // It is one value on many lines, whose own error says more.
    if (!std::exchange(has_lines, true) && !json.ok()) return whole.status();
    RETURN_IF_ERROR(add(std::move(json), fmt::format("line {}", number)));
  }
  return all;
}

}  // namespace

absl::StatusOr<std::vector<Conversation>> ReadConversations(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const std::string text, ReadTextStream(path));
  absl::StatusOr<std::vector<Conversation>> all = ParseConversations(text);
  if (all.ok() && all->empty()) all = InvalidArgument("it has no conversation");
  RETURN_IF_ERROR(WithContext(all.status(), Printable(path.string())));
  return all;
}

ConversationTraffic::ConversationTraffic(const BenchFlags& flags, std::string model,
                                         std::vector<Conversation> conversations)
    : flags_(flags), model_(std::move(model)), conversations_(std::move(conversations)) {
  for (size_t index = 0; index < conversations_.size(); ++index) ready_.push_back({index});
}

int64_t ConversationTraffic::turn_count() const {
  int64_t turns = 0;
  for (const Conversation& each : conversations_) turns += std::ssize(each.prompt_sizes);
  return turns;
}

Traffic::Request ConversationTraffic::Next() {
  const Turn turn = ready_.front();
  ready_.pop_front();
  const Conversation& conversation = conversations_[turn.conversation];
  OrderedJson body = OrderedJson::object();
  int max_tokens = flags_.output_tokens;
  for (const auto& [name, value] : conversation.request->items()) {
    if (name == "messages") {
      body[name] = OrderedJson(
          value.begin(),
          value.begin() + static_cast<ptrdiff_t>(conversation.prompt_sizes[turn.index]));
    } else if (name != "max_tokens" && name != "max_completion_tokens") {
      body[name] = value;
    } else if (value.is_number_unsigned()) {
      max_tokens = value.get<int>();
    }
  }
  return {
      .body = ChatBody(flags_, model_, std::move(body), max_tokens),
      .expected = {.reusable_tokens = turn.reusable_tokens, .asked_tokens = max_tokens},
      .on_end = [this, turn, turns = conversation.prompt_sizes.size()](const Measurement& ended) {
        if (turn.index + 1 == turns) return;
        ready_.push_back({turn.conversation, turn.index + 1,
                          std::max(turn.reusable_tokens, ended.input_tokens)});
      }};
}

}  // namespace conclave::cli
