// Renders a conversation into a prompt, as transformers' apply_chat_template does.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/json.h"

namespace conclave::text {

// What one rendering may use. Templates come with models, so they are not trusted.
struct TemplateLimits {
  // A step is about one operation of the template, or the copying of a few hundred bytes.
  int64_t steps = 200'000'000;
  // For all the values that are alive at once. No string, the output included, may exceed an
  // eighth.
  int64_t bytes = int64_t{1} << 30;
};

// Immutable, so any number of threads may share one.
class ChatTemplate {
 public:
  // Syntax errors and unsupported constructs are reported with their line.
  static absl::StatusOr<std::unique_ptr<ChatTemplate>> Compile(const std::string& source,
                                                               TemplateLimits limits = {});

  virtual ~ChatTemplate() = default;

  // `variables` is an object: messages, add_generation_prompt, bos_token and so on. The template's
  // own raise_exception, a type error, and too many steps or too much output are kInvalidArgument.
  virtual absl::StatusOr<std::string> Render(const OrderedJson& variables) const = 0;
  // Text that shows how the model spells its reasoning and tool calls: the template's source.
  virtual std::string_view markup() const = 0;
};

}  // namespace conclave::text
