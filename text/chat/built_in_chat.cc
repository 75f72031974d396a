#include "text/chat/built_in_chat.h"

#include <nlohmann/json.hpp>

#include "base/file.h"
#include "base/status.h"
#include "text/chat/deepseek_v4_fixed_text.h"
#include "text/chat/deepseek_v4_prompt.h"

namespace conclave::text {
namespace {

class DeepSeekV4Chat final : public ChatTemplate {
 public:
  explicit DeepSeekV4Chat(deepseek_v4::Release release) : release_(release) {}

  absl::StatusOr<std::string> Render(const OrderedJson& variables) const override {
    ASSIGN_OR_RETURN(const deepseek_v4::Conversation conversation,
                     deepseek_v4::ReadConversation(variables));
    return deepseek_v4::WritePrompt(conversation, release_);
  }

  std::string_view markup() const override { return deepseek_v4::kBeforeTools; }

 private:
  const deepseek_v4::Release release_;
};

// No config names the release. Its own encoder shows it, in a folder that has kept that. Otherwise
// the drafter is the best sign, since April's has none.
absl::StatusOr<deepseek_v4::Release> ReleaseOf(const std::filesystem::path& folder) {
  ASSIGN_OR_RETURN(Json config, ReadJsonObject(folder / "config.json"));
  const absl::StatusOr<std::string> encoder = ReadTextFile(folder / "encoding/encoding_dsv4.py");
  const bool is_0731 = encoder.ok() ? encoder->find("Beyond maximum") != std::string::npos
                                    : !config["dspark_block_size"].is_null();
  return is_0731 ? deepseek_v4::Release::k0731 : deepseek_v4::Release::kApril;
}

}  // namespace

absl::StatusOr<std::unique_ptr<ChatTemplate>> FindBuiltInChat(std::string_view family,
                                                              const std::filesystem::path& folder) {
  if (family != "DeepSeek V4") return NotFound("it has none");
  ASSIGN_OR_RETURN(const deepseek_v4::Release release, ReleaseOf(folder));
  return std::make_unique<DeepSeekV4Chat>(release);
}

}  // namespace conclave::text
