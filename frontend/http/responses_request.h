// Reads a request of OpenAI's Responses API as a chat.
#pragma once

#include <string_view>

#include <absl/status/statusor.h>

#include "frontend/http/reply_writer.h"

namespace conclave::frontend {

// As ParseOpenAiRequest. What needs a stored response, conversation or prompt is refused by name.
absl::StatusOr<HttpGeneration> ParseResponsesRequest(std::string_view body,
                                                     const CallContext& context);

}  // namespace conclave::frontend
