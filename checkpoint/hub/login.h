// The token that `hf auth login` gets through a browser expires. It is stored with a second one,
// which buys a new pair.
#pragma once

#include <string>

#include "checkpoint/hub/settings.h"

namespace conclave::checkpoint {

// The token to send. One that is about to expire is first renewed, and saved where huggingface_hub
// keeps it. If that fails there is a warning, and an expired token is left out, so that public
// models can still be read.
std::string CurrentToken(const HubSettings& settings);

}  // namespace conclave::checkpoint
