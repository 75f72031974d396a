// The input is a chat template, which renders one conversation under tight limits.

#include <nlohmann/json.hpp>

#include "base/unicode.h"
#include "tests/fuzz/fuzz_target.h"
#include "text/chat/chat_template.h"

namespace conclave {
namespace {

constexpr text::TemplateLimits kLimits = {.steps = 20'000, .bytes = 1 << 20};
constexpr std::string_view kVariables = R"({
    "messages": [
        {"role": "system", "content": " Be brief. "},
        {"role": "user", "content": "Café\n你好"},
        {"role": "assistant", "content": null,
         "tool_calls": [{"function": {"name": "add", "arguments": {"a": -1, "b": 2.5}}}]}],
    "tools": [{"name": "add", "required": ["a", "b"]}],
    "add_generation_prompt": true, "bos_token": "<s>"})";

void Fuzz(std::string_view input) {
  static const OrderedJson variables = ParseOrderedJson(kVariables).value();
  const auto compiled = text::ChatTemplate::Compile(std::string(input), kLimits);
  if (!Accepted(compiled.status())) return;
  const absl::StatusOr<std::string> prompt = (*compiled)->Render(variables);
  if (!Accepted(prompt.status())) return;
  CONCLAVE_CHECK(IsUtf8(*prompt) && std::ssize(*prompt) <= kLimits.bytes / 8);
}

}  // namespace
}  // namespace conclave

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  conclave::Fuzz(conclave::AsText(data, size));
  return 0;
}
