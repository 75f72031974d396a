#include "frontend/requests/tokenizing.h"

#include <algorithm>
#include <utility>

#include "base/unicode.h"
#include "frontend/api/field_error.h"
#include "frontend/chat/chat_size.h"
#include "frontend/requests/overflow_screen.h"
#include "frontend/requests/render_chat.h"
#include "frontend/requests/sampling.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

// Real text has about 4.
constexpr size_t kMostBytesPerToken = 32;
constexpr size_t kAlwaysReadBytes = 64 << 10;
// Clients count tokens to learn how much to cut, so they may send more than the context holds.
constexpr int kAlwaysTokenizedContext = 1 << 18;
constexpr int kAlwaysDetokenizedTokens = 1 << 20;

// Text grows by doubling, and is then written as JSON, which does too.
constexpr size_t kCopiesOfText = 4;
constexpr size_t kBytesOfATokenId = 24;
constexpr size_t kBytesOfATokenString = 72;

size_t MostTextBytes(int max_model_len) {
  return std::max(kMostBytesPerToken * max_model_len, kAlwaysReadBytes);
}

absl::StatusOr<std::vector<int32_t>> EncodeAs(Encoding encoding, const text::Tokenizer& tokenizer,
                                              std::string_view text) {
  return encoding.is_escaped ? tokenizer.EncodeEscaped(text, encoding.add_special_tokens)
                             : tokenizer.Encode(text, encoding.add_special_tokens);
}

}  // namespace

absl::StatusOr<RenderedChat> RenderWithinLimits(const v1::Chat& chat, const ServedModel& model,
                                                int max_model_len, bool must_fit) {
  const ChatSize size(chat);
  if (must_fit) {
    RETURN_IF_ERROR(
        Blaming("messages", size.CheckLength(max_model_len, MostTextBytes(max_model_len))));
  }
  RETURN_IF_ERROR(size.CheckValues(max_model_len));
  if (must_fit && size.is_dense()) {
    RETURN_IF_ERROR(Blaming("messages", ScreenChat(chat, model, max_model_len)));
  }
  RenderedChat rendered{.memory = MemoryCharge::ForThisThread(),
                        .bytes_of_tools = size.bytes_of_tools(),
                        .is_escaped = RendersEscaped(chat, model)};
  RETURN_IF_ERROR(rendered.memory.Take(size.bytes_to_render()));
  ASSIGN_OR_RETURN(rendered.prompt, RenderChat(chat, model));
  rendered.memory.Set(rendered.prompt.capacity() + kCopiesOfText * size.bytes_of_tools());
  return rendered;
}

absl::StatusOr<std::vector<int32_t>> EncodePrompt(const text::Tokenizer& tokenizer,
                                                  std::string_view text, Encoding encoding,
                                                  int max_model_len, std::optional<int32_t> last) {
  const size_t most = MostTextBytes(max_model_len);
  if (text.size() <= most) {
    if (!last) RETURN_IF_ERROR(ScreenText(tokenizer, text, max_model_len));
    return EncodeAs(encoding, tokenizer, text);
  }
  if (last) {
    const auto start = std::find_if(text.end() - most, text.end(), StartsCharacter);
    ASSIGN_OR_RETURN(std::vector<int32_t> tokens,
                     EncodeAs(encoding, tokenizer, {start, text.end()}));
    if (std::ssize(tokens) > *last) return tokens;
  }
  return ContextOverflow({max_model_len}, fmt::format("the prompt has {} bytes", text.size()));
}

void TruncatePrompt(const text::Tokenizer& tokenizer, bool has_added_tokens, int32_t length,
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
}

absl::StatusOr<std::string> DecodePrompt(const text::Tokenizer& tokenizer,
                                         absl::Span<const int32_t> tokens) {
  size_t bytes = 0;
  for (const int32_t token : tokens) bytes += tokenizer.TokenBytes(token).size();
  MemoryCharge memory = MemoryCharge::ForThisThread();
  RETURN_IF_ERROR(memory.Take(kCopiesOfText * bytes));
  text::Detokenizer detokenizer(tokenizer, {.skip_special_tokens = false, .starts_text = true});
  std::string text;
  for (const int32_t token : tokens) text += detokenizer.Push(token);
  text += detokenizer.Flush();
  return text;
}

absl::StatusOr<v1::TokenizeReply> Answer(const v1::TokenizeRequest& request,
                                         const ServedModel& model, int max_model_len,
                                         MemoryCharge& memory) {
  if (request.prompt_case() == v1::TokenizeRequest::PROMPT_NOT_SET) {
    return InvalidArgument("the request has no prompt: set text or chat");
  }
  RenderedChat chat;
  if (request.has_chat()) {
    ASSIGN_OR_RETURN(chat,
                     RenderWithinLimits(request.chat(), model, max_model_len, /*must_fit=*/false));
  }
  const std::string& text = request.has_chat() ? chat.prompt : request.text();
  const size_t most = kMostBytesPerToken * std::max(max_model_len, kAlwaysTokenizedContext);
  if (text.size() > most) {
    return BadField(request.has_chat() ? "messages" : "prompt", "may have {} bytes, not {}", most,
                    text.size());
  }
  const bool add_special_tokens =
      request.has_add_special_tokens() ? request.add_special_tokens() : request.has_text();
  ASSIGN_OR_RETURN(const std::vector<int32_t> tokens,
                   EncodeAs({add_special_tokens, chat.is_escaped}, *model.tokenizer, text));

  RETURN_IF_ERROR(memory.Take(tokens.size() * kBytesOfATokenId));
  v1::TokenizeReply reply;
  reply.set_max_model_len(max_model_len);
  reply.mutable_token_ids()->Add(tokens.begin(), tokens.end());
  if (!request.return_token_strings()) return reply;
  size_t bytes = tokens.size() * kBytesOfATokenString;
  for (const int32_t token : tokens)
    bytes += kCopiesOfText * model.tokenizer->Spelling(token).size();
  RETURN_IF_ERROR(memory.Take(bytes));
  for (const int32_t token : tokens) {
    reply.add_token_strings(text::ToValidUtf8(model.tokenizer->Spelling(token)));
  }
  return reply;
}

absl::StatusOr<v1::DetokenizeReply> Answer(const v1::DetokenizeRequest& request,
                                           const ServedModel& model, int max_model_len,
                                           MemoryCharge& memory) {
  const int most = std::max(max_model_len, kAlwaysDetokenizedTokens);
  if (request.token_ids_size() > most) {
    return BadField("tokens", "may have {} items, not {}", most, request.token_ids_size());
  }
  RETURN_IF_ERROR(CheckTokens("tokens", request.token_ids(),
                              std::max(model.vocabulary_size(), model.tokenizer->size())));
  v1::DetokenizeReply reply;
  ASSIGN_OR_RETURN(*reply.mutable_text(), DecodePrompt(*model.tokenizer, request.token_ids()));
  RETURN_IF_ERROR(memory.Take(kCopiesOfText * reply.text().size()));
  return reply;
}

}  // namespace conclave::frontend
