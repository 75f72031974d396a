// Finds out what a chat template leaves out of a conversation.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

// Under a `tool_choice` of "none" the model need not see the tools.
inline bool OffersTools(const v1::Chat& chat) {
  return !chat.tools().empty() && chat.tool_choice().mode() != v1::ToolChoice::MODE_NONE;
}

// A conversation of the same shape, in which each text, call and tool is a short mark of its own.
// The real texts would not do: they repeat, and templates trim and escape them.
//
// Reasoning has no mark, since templates drop that of earlier turns as their models expect. Nor do
// labels: ids, and a message's `name`.
class StandIn {
 public:
  explicit StandIn(const v1::Chat& original);

  const v1::Chat& chat() const { return chat_; }
  // The path of the first field, such as "messages[2].content", whose mark the prompt lacks.
  std::optional<std::string> FirstLost(std::string_view prompt) const;

 private:
  struct Origin {
    const char* list;
    int index;
    const char* member;
  };

  std::string Mark(Origin origin);
  void AddMessage(const v1::ChatMessage& original, int index);
  void AddTool(const v1::Tool& original, int index);

  v1::Chat chat_;
  std::vector<Origin> origins_;  // by the mark's number
};

}  // namespace conclave::frontend
