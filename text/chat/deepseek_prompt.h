// Writes a conversation in one of DeepSeek's chat encodings.
#pragma once

#include <string>

#include "text/chat/deepseek_conversation.h"

namespace conclave::text::deepseek {

std::string WritePrompt(const Conversation& conversation);

// The text that tells the model how to call tools and to reason.
std::string ToolInstructions(Release release);

}  // namespace conclave::text::deepseek
