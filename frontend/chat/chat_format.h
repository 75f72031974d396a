// A chat template, and what trial renderings have shown of it.
#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/json.h"
#include "frontend/chat/arrangement.h"
#include "text/chat/chat_template.h"

namespace conclave::frontend {

// Immutable, so any thread may use it.
struct ChatFormat {
  // `variables` are those that every rendering gets.
  static absl::StatusOr<ChatFormat> Compile(const std::string& source,
                                            const OrderedJson& variables);
  // See FindBuiltInChat.
  static absl::StatusOr<ChatFormat> BuiltIn(std::string_view family,
                                            const std::filesystem::path& folder,
                                            const OrderedJson& variables);

  std::shared_ptr<const text::ChatTemplate> chat_template;
  std::optional<std::string> source;  // absent for a built-in encoding
  TemplateShapes shapes;
};

}  // namespace conclave::frontend
