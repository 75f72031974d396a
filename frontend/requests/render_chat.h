#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

// Applies the model's chat template, with the variables that transformers gives it. What the
// template would lose is rewritten so that it does not, or else refused by its place in the
// request.
absl::StatusOr<std::string> RenderChat(const v1::Chat& chat, const ServedModel& model);
// Whether that prompt is for Tokenizer::EncodeEscaped.
bool RendersEscaped(const v1::Chat& chat, const ServedModel& model);
// Its prompt under each of the rewrites that lose nothing, of which a longer chat that held this
// one might need any. Empty if there is none.
std::vector<std::string> RenderChatEveryWay(const v1::Chat& chat, const ServedModel& model);

}  // namespace conclave::frontend
