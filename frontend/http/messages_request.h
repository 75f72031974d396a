// Reads a request of Anthropic's Messages API as a chat.
#pragma once

#include <string_view>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/http/reply_writer.h"

namespace conclave::frontend {

// As ParseOpenAiRequest. What clients vary from turn to turn does not reach the prompt.
absl::StatusOr<HttpGeneration> ParseMessagesRequest(std::string_view body,
                                                    const CallContext& context);
absl::StatusOr<v1::TokenizeRequest> ParseCountTokensRequest(std::string_view body);

}  // namespace conclave::frontend
