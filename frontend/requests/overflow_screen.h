// Finds out in little memory that a prompt is far too long for the context.
//
// Rendering many short messages, or tokenizing one long word, takes dozens of times their size. So
// such a prompt is first counted a slice at a time. That count is not exact, and refuses only what
// is over the context by an eighth. Any other fault is left for the whole prompt to show.
#pragma once

#include <string_view>

#include <absl/status/status.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

// Next to free for a text that is likely to fit.
absl::Status ScreenText(const text::Tokenizer& tokenizer, std::string_view text, int max_model_len);
// For a chat that fits, it takes about as long as rendering and tokenizing it.
absl::Status ScreenChat(const v1::Chat& chat, const ServedModel& model, int max_model_len);

}  // namespace conclave::frontend
