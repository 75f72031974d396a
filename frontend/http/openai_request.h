// Reads the bodies of OpenAI's requests, with vLLM's extensions.
#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

enum class OpenAiRoute : uint8_t { kCompletions, kChat };

// What the body says about the shape of the response.
struct ResponseOptions {
  OpenAiRoute route = OpenAiRoute::kCompletions;
  bool stream = false;
  bool include_usage = false;
  bool usage_in_every_chunk = false;
  bool echo = false;
  bool logprobs = false;
  bool prompt_logprobs = false;
  bool token_ids = false;
  bool tokens_as_ids = false;
};

struct OpenAiRequest {
  v1::GenerateRequest generate;  // its request_id is also the response's id
  ResponseOptions response;
};

// These check types, and leave ranges to the request path that gRPC shares. Null counts as absent.
// An unknown field is ignored, but a known one that is not implemented is refused by name.
// `request_id` is the X-Request-Id header, or empty. With no route, a body with messages is a chat.
absl::StatusOr<OpenAiRequest> ParseOpenAiRequest(std::optional<OpenAiRoute> given_route,
                                                 std::string_view body,
                                                 std::string_view request_id);
absl::StatusOr<v1::TokenizeRequest> ParseTokenizeRequest(std::string_view body);
absl::StatusOr<v1::DetokenizeRequest> ParseDetokenizeRequest(std::string_view body);

}  // namespace conclave::frontend
