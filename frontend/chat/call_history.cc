#include "frontend/chat/call_history.h"

#include <algorithm>
#include <map>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include <fmt/core.h>

#include "frontend/chat/arrangement.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

// For each call of the first message, its result among those before the assistant's next message,
// or null. Ids decide, and then the order does.
std::vector<v1::ChatMessage*> ResultsOfCalls(std::span<v1::ChatMessage> messages) {
  const auto& calls = messages.front().tool_calls();
  std::multimap<std::string_view, v1::ChatMessage*> by_id;
  std::set<v1::ChatMessage*> unclaimed;
  for (v1::ChatMessage& message : messages.subspan(1)) {
    if (calls.empty() || message.role() == "assistant" || !message.tool_calls().empty()) break;
    if (message.role() != "tool") continue;
    by_id.emplace(message.tool_call_id(), &message);
    unclaimed.insert(&message);
  }
  std::vector<v1::ChatMessage*> results(calls.size());
  for (int index = 0; index < calls.size(); ++index) {
    const auto found = by_id.lower_bound(calls[index].id());
    if (found == by_id.end() || found->first != calls[index].id()) continue;
    results[index] = by_id.extract(found).mapped();
    unclaimed.erase(results[index]);
  }
  for (v1::ChatMessage*& result : results) {
    if (result == nullptr && !unclaimed.empty())
      result = unclaimed.extract(unclaimed.begin()).value();
  }
  return results;
}

bool IsAnswer(const v1::ChatMessage& message) {
  return message.role() == "assistant" && message.tool_calls().empty();
}

// Once an answer has come, the template drops the reasoning before it. So the text beside a call is
// then a message of its own, and until then it follows the reasoning.
void SetTextBesideCall(bool is_answered, v1::ChatMessage& calling,
                       std::vector<v1::ChatMessage>& out) {
  std::string text = TextOf(calling);
  calling.clear_content();
  calling.clear_content_parts();
  if (text::TrimSpaces(text).empty()) return;
  if (is_answered) {
    out.emplace_back().set_role(calling.role());
    out.back().set_content(std::move(text));
  } else {
    calling.set_content(calling.reasoning().empty() ? text : calling.reasoning() + "\n\n" + text);
    calling.clear_reasoning();
  }
}

}  // namespace

void NameToolsInCallIds(std::vector<v1::ChatMessage>& messages) {
  int number = 0;
  for (size_t at = 0; at < messages.size(); ++at) {
    const std::vector<v1::ChatMessage*> results = ResultsOfCalls(std::span(messages).subspan(at));
    for (int index = 0; index < std::ssize(results); ++index) {
      v1::ToolCall& call = *messages[at].mutable_tool_calls(index);
      call.set_id(fmt::format("functions.{}:{}", call.name(), number++));
      if (results[index] != nullptr) results[index]->set_tool_call_id(call.id());
    }
  }
}

void SeparateCalls(std::vector<v1::ChatMessage>& messages) {
  const size_t answered =
      messages.rend() - std::find_if(messages.rbegin(), messages.rend(), IsAnswer);
  std::vector<v1::ChatMessage> separated;
  std::set<const v1::ChatMessage*> placed;
  for (size_t at = 0; at < messages.size(); ++at) {
    if (placed.contains(&messages[at])) continue;
    const std::vector<v1::ChatMessage*> results = ResultsOfCalls(std::span(messages).subspan(at));
    if (results.empty()) {
      separated.push_back(std::move(messages[at]));
      continue;
    }
    v1::ChatMessage& first = messages[at];
    google::protobuf::RepeatedPtrField<v1::ToolCall> calls;
    calls.Swap(first.mutable_tool_calls());
    SetTextBesideCall(at < answered, first, separated);
    for (int index = 0; index < calls.size(); ++index) {
      v1::ChatMessage& calling = separated.emplace_back(index == 0 ? first : v1::ChatMessage());
      calling.set_role(first.role());
      *calling.add_tool_calls() = std::move(calls[index]);
      if (results[index] == nullptr) continue;
      separated.push_back(std::move(*results[index]));
      placed.insert(results[index]);
    }
  }
  messages = std::move(separated);
}

}  // namespace conclave::frontend
