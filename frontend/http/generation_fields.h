// The fields that all the HTTP APIs that generate have in common, with vLLM's extensions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "conclave/v1/inference.pb.h"
#include "frontend/api/json_field.h"

namespace conclave::frontend {

// Reads the model, the sampling, the cache's salt and the priority. The request's id is `id_prefix`
// and then the X-Request-Id header, the body's request_id, or something random.
void ReadGenerationFields(const JsonField& body, std::string_view id_prefix,
                          std::string_view id_header, v1::GenerateRequest& request);
// For an API whose response has one choice, and no place for tokens or their scores.
void RefuseChoicesAndScores(const JsonField& body);

void ReadTokens(const JsonField& list, google::protobuf::RepeatedField<int32_t>& out);
// Empty, with a fault recorded, if it is absent or no string.
std::string RequiredText(const JsonField& field);

}  // namespace conclave::frontend
