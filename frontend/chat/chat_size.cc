#include "frontend/chat/chat_size.h"

#include <algorithm>

#include "base/json_text.h"
#include "frontend/api/field_error.h"
#include "net/client_limits.h"

namespace conclave::frontend {
namespace {

// A value that is shown takes a token, but a template need not show them all.
constexpr size_t kAlwaysAllowedValues = 1 << 16;
// Below this a chat is cheap to render, which gives an error with the true count of tokens.
constexpr size_t kAlwaysRenderedMessages = 1024;
// A marker and some text.
constexpr size_t kFewestTokensOfAMessage = 2;

// A stand-in, a rearranged copy and the template's variables are alive at once.
constexpr size_t kCopiesOfAnItem = 4;
constexpr size_t kCopiesWhileRendering = 5;
constexpr size_t kBytesOfAValue = 128;

}  // namespace

ChatSize::ChatSize(const v1::Chat& chat)
    : messages_(chat.messages_size()), bytes_(chat.ByteSizeLong()) {
  for (const v1::Tool& tool : chat.tools()) {
    AddJson(tool.parameters_json());
    bytes_of_tools_ += net::kBytesOfAnItem + tool.name().size() +
                       2 * tool.parameters_json().size() + tool.input_lark().size() +
                       tool.input_regex().size();
  }
  bytes_of_tools_ += json_values_ * kBytesOfAValue;
  items_ = messages_ + chat.tools_size();
  AddJson(chat.template_variables_json());
  for (const v1::ChatMessage& message : chat.messages()) {
    items_ += message.content_parts_size() + message.tool_calls_size();
    for (const v1::ToolCall& call : message.tool_calls()) AddJson(call.arguments());
    if (message.role() == "assistant") continue;
    shown_bytes_ += message.content().size();
    for (const std::string& part : message.content_parts()) shown_bytes_ += part.size();
  }
}

void ChatSize::AddJson(const std::string& text) { json_values_ += CountJsonValues(text); }

absl::Status ChatSize::CheckValues(int max_model_len) const {
  const size_t most = std::max<size_t>(max_model_len, kAlwaysAllowedValues);
  if (json_values_ <= most) return absl::OkStatus();
  return InvalidArgument(
      "the tools, the calls' arguments and the template's variables may have {} JSON values in "
      "all, not {}",
      most, json_values_);
}

absl::Status ChatSize::CheckLength(int max_model_len, size_t most_text_bytes) const {
  if (messages_ > std::max(max_model_len / kFewestTokensOfAMessage, kAlwaysRenderedMessages)) {
    return ContextOverflow({max_model_len}, fmt::format("the chat has {} messages", messages_));
  }
  if (shown_bytes_ <= most_text_bytes) return absl::OkStatus();
  return ContextOverflow({max_model_len},
                         fmt::format("the prompt has over {} bytes", shown_bytes_));
}

bool ChatSize::is_dense() const {
  constexpr size_t kItemsOfACheapChat = 2048;
  constexpr size_t kBytesOfAShortItem = 320;
  const size_t items = items_ + json_values_ / kValuesLikeAnItem;
  return items > kItemsOfACheapChat && bytes_ < items * kBytesOfAShortItem;
}

size_t ChatSize::bytes_to_render() const {
  return kCopiesOfAnItem * (items_ * net::kBytesOfAnItem + json_values_ * kBytesOfAValue) +
         kCopiesWhileRendering * bytes_;
}

}  // namespace conclave::frontend
