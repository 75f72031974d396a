// Reads the bodies of OpenAI's requests, with vLLM's extensions.
#pragma once

#include <optional>
#include <string_view>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/http/completion_writer.h"

namespace conclave::frontend {

// These check types, and leave ranges to the request path that gRPC shares. Null counts as absent.
// An unknown field is ignored, but a known one that is not implemented is refused by name.
// With no route, a body with messages is a chat.
absl::StatusOr<HttpGeneration> ParseOpenAiRequest(std::optional<OpenAiRoute> given_route,
                                                  std::string_view body,
                                                  const CallContext& context);
absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body);

}  // namespace conclave::frontend
