// Writes a conversation in DeepSeek-V4's chat encoding.
#pragma once

#include <cstdint>
#include <string>

#include "text/chat/deepseek_v4_conversation.h"

namespace conclave::text::deepseek_v4 {

// The releases differ in the paragraph that each effort adds.
enum class Release : uint8_t { kApril, k0731 };

std::string WritePrompt(const Conversation& conversation, Release release);

}  // namespace conclave::text::deepseek_v4
