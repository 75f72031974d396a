#include "frontend/chat/chat_slices.h"

#include <cstddef>
#include <string>

#include "base/json_text.h"
#include "frontend/chat/chat_size.h"

namespace conclave::frontend {
namespace {

constexpr size_t kItemsOfASlice = 512;
// Switches are short. Documents are not, and would be rendered for every slice.
constexpr size_t kMostBytesOfVariables = 1024;

bool IsResult(const v1::ChatMessage& message) {
  return message.role() == "tool" || message.role() == "function";
}

// Templates cut reasoning out of the assistant's text by its tags, or take the text before a call
// to be reasoning.
std::string SurelyShown(const v1::ChatMessage& message, const std::string& text) {
  if (message.role() != "assistant") return text;
  if (!message.tool_calls().empty()) return "";
  return text.find_first_of("<[") == std::string::npos ? text : "a";
}

class Slicer {
 public:
  Slicer(const v1::Chat& chat, const SliceVisitor& visit) : visit_(visit) {
    *empty_.mutable_tool_choice() = chat.tool_choice();
    if (chat.template_variables_json().size() <= kMostBytesOfVariables) {
      empty_.set_template_variables_json(chat.template_variables_json());
    }
    // A chat with tools may have a template of its own.
    if (!chat.tools().empty()) {
      v1::Tool& tool = *empty_.add_tools();
      tool.set_name("a");
      tool.set_description("a");
      tool.set_parameters_json(R"({"type":"object","properties":{}})");
    }
    slice_ = empty_;
  }

  void Add(const v1::Tool& tool) {
    if (items_ >= kItemsOfASlice) Flush();
    if (!goes_on_) return;
    *slice_.add_tools() = tool;
    items_ += 2 + CountJsonValues(tool.parameters_json()) / kValuesLikeAnItem;
  }

  void Add(const v1::ChatMessage& message) {
    // Templates want a result to follow its call.
    if (items_ >= kItemsOfASlice * (IsResult(message) ? 2 : 1)) Flush();
    if (!goes_on_) return;
    v1::ChatMessage& copy = Open(message);
    copy.set_content(SurelyShown(message, message.content()));
    if (message.has_name()) copy.set_name(message.name());
    if (message.has_tool_call_id()) copy.set_tool_call_id(message.tool_call_id());
    for (const std::string& part : message.content_parts()) {
      Continue(message, 1).add_content_parts(SurelyShown(message, part));
    }
    for (const v1::ToolCall& call : message.tool_calls()) {
      const size_t items = 1 + CountJsonValues(call.arguments()) / kValuesLikeAnItem;
      *Continue(message, items).add_tool_calls() = call;
    }
  }

  void Flush() {
    if (items_ == 0) return;
    v1::Chat frame = empty_;
    AddQuestion(frame);
    // Templates write more of the turns that follow the last question.
    if (slice_.messages().empty() || slice_.messages().rbegin()->role() != "user") {
      AddQuestion(slice_);
    }
    goes_on_ = goes_on_ && visit_(slice_, frame);
    slice_ = empty_;
    items_ = 0;
  }

 private:
  static void AddQuestion(v1::Chat& chat) {
    v1::ChatMessage& question = *chat.add_messages();
    question.set_role("user");
    question.set_content("a");
  }

  v1::ChatMessage& Open(const v1::ChatMessage& message) {
    // Templates often insist that the user begins.
    if (items_ == 0 && (message.role() == "assistant" || IsResult(message))) AddQuestion(slice_);
    ++items_;
    v1::ChatMessage& copy = *slice_.add_messages();
    copy.set_role(message.role());
    return copy;
  }

  // The copy of `message` that takes its next items.
  v1::ChatMessage& Continue(const v1::ChatMessage& message, size_t items) {
    if (items_ >= 2 * kItemsOfASlice) {
      Flush();
      Open(message);
    }
    items_ += items;
    return *slice_.mutable_messages()->rbegin();
  }

  const SliceVisitor& visit_;
  v1::Chat empty_;
  v1::Chat slice_;
  size_t items_ = 0;  // in the slice
  bool goes_on_ = true;
};

}  // namespace

void ForEachSlice(const v1::Chat& chat, const SliceVisitor& visit) {
  Slicer slicer(chat, visit);
  for (const v1::ChatMessage& message : chat.messages()) slicer.Add(message);
  slicer.Flush();
  for (const v1::Tool& tool : chat.tools()) slicer.Add(tool);
  slicer.Flush();
}

}  // namespace conclave::frontend
