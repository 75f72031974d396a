// What a reply must match, and how its text is taken apart.
#pragma once

#include <string_view>

#include <absl/status/status.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/choice.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

// If so, SetReplyForm may take a Detour.
bool NeedsGrammar(const v1::GenerateRequest& request);

// Sets the choice's grammar and parsing from the request's constraint and tools. `chat_prompt` is
// the rendered chat, if the request has one.
absl::Status SetReplyForm(const v1::GenerateRequest& request, const ServedModel& model,
                          std::string_view chat_prompt, Choice& choice);

}  // namespace conclave::frontend
