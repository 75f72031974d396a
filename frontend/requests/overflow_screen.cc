#include "frontend/requests/overflow_screen.h"

#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include "base/unicode.h"
#include "frontend/api/field_error.h"
#include "frontend/chat/chat_slices.h"
#include "frontend/requests/render_chat.h"

namespace conclave::frontend {
namespace {

constexpr size_t kSliceBytes = 8 << 10;
// Below this a text is cheap to tokenize, which gives an error with the true count.
constexpr size_t kNeverScreenedBytes = 64 << 10;
constexpr double kUsualTokensOfAByte = 0.25;

int64_t SurelyTooMany(int max_model_len) { return int64_t{max_model_len} + max_model_len / 8; }

// Removes a slice from the start of `text`, and counts its tokens.
int64_t CountNextSlice(const text::Tokenizer& tokenizer, std::string_view& text) {
  const std::string_view slice(
      text.begin(),
      std::find_if(text.begin() + std::min(kSliceBytes, text.size()), text.end(), StartsCharacter));
  text.remove_prefix(slice.size());
  const absl::StatusOr<std::vector<int32_t>> tokens = tokenizer.Encode(slice, false);
  return tokens.ok() ? std::ssize(*tokens) : 0;
}

enum class Ways : bool { kUsual, kEvery };

// The tokens of each prompt that the chat may become.
std::vector<int64_t> CountChat(const v1::Chat& chat, const ServedModel& model, Ways ways) {
  std::vector<std::string> prompts;
  if (ways == Ways::kEvery) {
    prompts = RenderChatEveryWay(chat, model);
  } else if (absl::StatusOr<std::string> prompt = RenderChat(chat, model); prompt.ok()) {
    prompts.push_back(*std::move(prompt));
  }
  std::vector<int64_t> counts;
  for (std::string_view rest : prompts) {
    int64_t& tokens = counts.emplace_back();
    while (!rest.empty()) tokens += CountNextSlice(*model.tokenizer, rest);
  }
  return counts;
}

bool SlicesHaveOver(int64_t most, const v1::Chat& chat, const ServedModel& model, Ways ways) {
  int64_t tokens = 0;
  ForEachSlice(chat, [&](const v1::Chat& slice, const v1::Chat& frame) {
    const std::vector<int64_t> whole = CountChat(slice, model, ways);
    const std::vector<int64_t> repeated = CountChat(frame, model, ways);
    if (whole.empty() || repeated.empty()) return false;
    tokens += std::ranges::min(whole) - std::ranges::max(repeated);
    return tokens <= most;
  });
  return tokens > most;
}

absl::Status NoRoom(int max_model_len, std::string_view amount) {
  return ContextOverflow(
      {max_model_len},
      fmt::format("the prompt has {} tokens, which leaves no room for a reply", amount));
}

}  // namespace

absl::Status ScreenText(const text::Tokenizer& tokenizer, std::string_view text,
                        int max_model_len) {
  const int64_t too_many = SurelyTooMany(max_model_len);
  if (text.size() <= kNeverScreenedBytes || std::ssize(text) <= too_many) return absl::OkStatus();
  int64_t tokens = 0;
  for (std::string_view rest = text; !rest.empty();) {
    tokens += CountNextSlice(tokenizer, rest);
    const double rate =
        static_cast<double>(tokens) / static_cast<double>(text.size() - rest.size());
    const double to_come = std::max(rate, kUsualTokensOfAByte) * static_cast<double>(rest.size());
    if (tokens + static_cast<int64_t>(to_come) <= too_many) return absl::OkStatus();
  }
  return NoRoom(max_model_len, fmt::format("about {}", tokens));
}

absl::Status ScreenChat(const v1::Chat& chat, const ServedModel& model, int max_model_len) {
  const int64_t too_many = SurelyTooMany(max_model_len);
  // The first is cheaper, and lets most chats that fit go on.
  for (const Ways ways : {Ways::kUsual, Ways::kEvery}) {
    if (!SlicesHaveOver(too_many, chat, model, ways)) return absl::OkStatus();
  }
  return NoRoom(max_model_len, fmt::format("over {}", max_model_len));
}

}  // namespace conclave::frontend
