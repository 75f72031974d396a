#include "coordinator/requests/tokenizing.h"

#include <algorithm>

#include "coordinator/chat/render_chat.h"
#include "coordinator/field_error.h"
#include "coordinator/requests/sampling.h"
#include "text/detokenizer.h"
#include "text/unicode.h"

namespace conclave {
namespace {

// Real text has about 4.
constexpr size_t kMostBytesPerToken = 32;
constexpr size_t kAlwaysReadBytes = 64 << 10;
// Clients count tokens to learn how much to cut, so they may send more than the context holds.
constexpr int kAlwaysTokenizedContext = 1 << 18;
constexpr int kAlwaysDetokenizedTokens = 1 << 20;

}  // namespace

absl::StatusOr<std::vector<int32_t>> EncodePrompt(const Tokenizer& tokenizer, std::string_view text,
                                                  bool add_special_tokens, int max_model_len,
                                                  std::optional<int32_t> last) {
  const size_t most = std::max(kMostBytesPerToken * max_model_len, kAlwaysReadBytes);
  if (text.size() <= most) return tokenizer.Encode(text, add_special_tokens);
  if (last) {
    const auto start = std::find_if(text.end() - most, text.end(), StartsCharacter);
    ASSIGN_OR_RETURN(std::vector<int32_t> tokens,
                     tokenizer.Encode({start, text.end()}, add_special_tokens));
    if (std::ssize(tokens) > *last) return tokens;
  }
  return ContextOverflow(max_model_len, fmt::format("the prompt has {} bytes", text.size()));
}

void TruncatePrompt(const Tokenizer& tokenizer, bool has_added_tokens, int32_t length,
                    std::vector<int32_t>& tokens) {
  ptrdiff_t opening = 0;
  if (has_added_tokens) {
    const std::vector<int32_t> plain =
        tokenizer.Encode("a", false).value_or(std::vector<int32_t>());
    const std::vector<int32_t> whole = tokenizer.Encode("a", true).value_or(plain);
    opening = std::ranges::search(whole, plain).begin() - whole.begin();
    if (std::ssize(whole) - std::ssize(plain) > length) opening = 0;
  }
  tokens.erase(tokens.begin() + opening, tokens.end() - (length - opening));
  tokens.shrink_to_fit();
}

std::string DecodePrompt(const Tokenizer& tokenizer, absl::Span<const int32_t> tokens) {
  Detokenizer detokenizer(tokenizer, {.skip_special_tokens = false, .starts_text = true});
  std::string text;
  for (const int32_t token : tokens) text += detokenizer.Push(token);
  return text + detokenizer.Flush();
}

absl::StatusOr<v1::TokenizeReply> Answer(const v1::TokenizeRequest& request,
                                         const ServedModel& model, int max_model_len) {
  if (request.prompt_case() == v1::TokenizeRequest::PROMPT_NOT_SET) {
    return InvalidArgument("the request has no prompt: set text or chat");
  }
  ASSIGN_OR_RETURN(const std::string text, request.has_chat()
                                               ? RenderChat(request.chat(), model)
                                               : absl::StatusOr<std::string>(request.text()));
  const size_t most = kMostBytesPerToken * std::max(max_model_len, kAlwaysTokenizedContext);
  if (text.size() > most) {
    return BadField(request.has_chat() ? "messages" : "prompt", "may have {} bytes, not {}", most,
                    text.size());
  }
  const bool add_special_tokens =
      request.has_add_special_tokens() ? request.add_special_tokens() : request.has_text();
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   model.tokenizer->Encode(text, add_special_tokens));

  v1::TokenizeReply reply;
  reply.set_max_model_len(max_model_len);
  reply.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  if (!request.return_token_strings()) return reply;
  for (const int32_t token : tokens) {
    reply.add_token_strings(ToValidUtf8(model.tokenizer->Spelling(token)));
  }
  return reply;
}

absl::StatusOr<v1::DetokenizeReply> Answer(const v1::DetokenizeRequest& request,
                                           const ServedModel& model, int max_model_len) {
  const int most = std::max(max_model_len, kAlwaysDetokenizedTokens);
  if (request.token_ids_size() > most) {
    return BadField("tokens", "may have {} items, not {}", most, request.token_ids_size());
  }
  RETURN_IF_ERROR(CheckTokens("tokens", request.token_ids(),
                              std::max(model.vocabulary_size(), model.tokenizer->size())));
  v1::DetokenizeReply reply;
  reply.set_text(DecodePrompt(*model.tokenizer, request.token_ids()));
  return reply;
}

}  // namespace conclave
