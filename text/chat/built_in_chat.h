// The chat encodings of models that were released without a template.
#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include <absl/status/statusor.h>

#include "text/chat/chat_template.h"

namespace conclave::text {

// `family` is ModelDescription's, and the folder's config tells its releases apart. The error is
// kNotFound if none is built in for that model.
absl::StatusOr<std::unique_ptr<ChatTemplate>> FindBuiltInChat(std::string_view family,
                                                              const std::filesystem::path& folder);

}  // namespace conclave::text
