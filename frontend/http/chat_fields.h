// Reads a chat as OpenAI's chat completions have it, in parts that the other APIs share.
#pragma once

#include <string>

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"
#include "frontend/http/thinking_fields.h"

namespace conclave::frontend {

// Stands for an image or a file in a tool's result. The model asked for it and the client keeps it,
// so a refusal would meet every later turn too.
inline constexpr char kUnreadableResult[] = "[An image or a file, which this model cannot read.]";

// Reads a body's messages, its tools, and what else goes to the chat template.
void ReadChat(const JsonField& body, v1::Chat& chat);

void ReadContentPart(const JsonField& part, v1::ChatMessage& out);
void AddReasoning(const std::string& text, v1::ChatMessage& out);
// "none", "auto" or "required".
void ReadToolMode(const JsonField& field, v1::ToolChoice& out);
// The model is offered only the `tools` of `allowed`, in its `mode`.
void ReadAllowedTools(const JsonField& allowed, std::string (*name_of)(const JsonField& tool),
                      v1::Chat& chat);
// Sets the template's variables from `thinking`, and from the body's chat_template_kwargs.
void SetThinking(const JsonField& body, const Thinking& thinking, v1::Chat& chat);

}  // namespace conclave::frontend
