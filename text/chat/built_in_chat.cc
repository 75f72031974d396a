#include "text/chat/built_in_chat.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/status.h"
#include "text/chat/deepseek_prompt.h"

namespace conclave::text {
namespace {

using deepseek::Release;

class DeepSeekChat final : public ChatTemplate {
 public:
  explicit DeepSeekChat(Release release)
      : release_(release), markup_(deepseek::ToolInstructions(release)) {}

  absl::StatusOr<std::string> Render(const OrderedJson& variables) const override {
    ASSIGN_OR_RETURN(const deepseek::Conversation conversation,
                     deepseek::ReadConversation(variables, release_));
    return deepseek::WritePrompt(conversation);
  }

  std::string_view markup() const override { return markup_; }

 private:
  const Release release_;
  const std::string markup_;
};

// A config's `model_type`, or one of its `architectures`.
constexpr std::pair<std::string_view, Release> kReleaseLabels[] = {
    {"deepseek_v32", Release::kV32},
    {"DeepseekV32ForCausalLM", Release::kV32},
    {"deepseek_v41", Release::kV41},
    {"deepseek_v41_text", Release::kV41},
    {"DeepseekV41ForCausalLM", Release::kV41},
    {"DeepseekV41ForConditionalGeneration", Release::kV41}};

std::optional<Release> ReleaseNamedBy(const Json& config) {
  const Json architectures = config.value("architectures", Json());
  for (const auto& [label, release] : kReleaseLabels) {
    const Json name = label;
    if (config.value("model_type", Json()) == name ||
        std::count(architectures.begin(), architectures.end(), name) > 0) {
      return release;
    }
  }
  return std::nullopt;
}

// No config names V4's release. Its own encoder shows it, in a folder that has kept that. Otherwise
// the drafter is the best sign, since April's has none.
Release ReleaseOfV4(const std::filesystem::path& folder, const Json& config) {
  const absl::StatusOr<std::string> encoder = ReadTextFile(folder / "encoding/encoding_dsv4.py");
  const bool is_0731 = encoder.ok() ? encoder->find("Beyond maximum") != std::string::npos
                                    : !config.value("dspark_block_size", Json()).is_null();
  return is_0731 ? Release::kV40731 : Release::kV4April;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChatTemplate>> FindBuiltInChat(std::string_view family,
                                                              const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(const Json config, ReadOptionalJsonObject(folder / "config.json"));
  std::optional<Release> release = ReleaseNamedBy(config);
  if (!release && family == "DeepSeek V4") release = ReleaseOfV4(folder, config);
  if (!release) return NotFound("it has none");
  return std::make_unique<DeepSeekChat>(*release);
}

}  // namespace conclave::text
