#include "frontend/http/logprobs.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/unicode.h"
#include "text/detokenizer.h"

namespace conclave::frontend {
namespace {

// JSON has no infinity. This is the value that OpenAI and vLLM use for it.
float Finite(const v1::Logprob& logprob) { return std::max(logprob.logprob(), -9999.0F); }

// Nothing predicts a prompt's first token.
bool IsScored(const v1::TokenLogprobs& scores) { return scores.actual().rank() > 0; }

}  // namespace

void LogprobWriter::WriteForChat(const v1::GenerateReply& reply) {
  json_.BeginObject().Key("content").BeginList();
  for (const v1::TokenLogprobs& scores : reply.logprobs()) {
    json_.BeginObject();
    WriteChatFields(scores.actual());
    json_.Key("top_logprobs").BeginList();
    for (const v1::Logprob& logprob : scores.top()) {
      json_.BeginObject();
      WriteChatFields(logprob);
      json_.EndObject();
    }
    json_.EndList().EndObject();
  }
  json_.EndList().EndObject();
}

void LogprobWriter::WriteForCompletion(const v1::GenerateReply& reply, bool echo,
                                       int64_t& text_offset) {
  const auto write_column = [&](std::string_view name, const auto& write) {
    json_.Key(name).BeginList();
    if (echo) std::ranges::for_each(reply.prompt_logprobs(), write);
    std::ranges::for_each(reply.logprobs(), write);
    json_.EndList();
  };
  using Scores = const v1::TokenLogprobs&;
  json_.BeginObject();
  write_column("text_offset", [&](Scores scores) {
    json_.Value(text_offset);
    text_offset += std::ranges::count_if(scores.actual().token(), StartsCharacter);
  });
  write_column("token_logprobs", [&](Scores scores) {
    IsScored(scores) ? json_.Value(Finite(scores.actual())) : json_.Value(nullptr);
  });
  write_column("tokens", [&](Scores scores) { json_.Value(TokenText(scores.actual())); });
  write_column("top_logprobs", [&](Scores scores) { WriteTopByText(scores); });
  json_.EndObject();
}

void LogprobWriter::WriteForPrompt(const v1::GenerateReply& reply) {
  json_.BeginList().Value(nullptr);
  for (const v1::TokenLogprobs& scores : reply.prompt_logprobs()) {
    if (!IsScored(scores)) continue;
    json_.BeginObject();
    WriteById(scores.actual());
    for (const v1::Logprob& logprob : scores.top()) {
      if (logprob.token_id() != scores.actual().token_id()) WriteById(logprob);
    }
    json_.EndObject();
  }
  json_.EndList();
}

void LogprobWriter::WriteChatFields(const v1::Logprob& logprob) {
  json_.Field("token", TokenText(logprob)).Field("logprob", Finite(logprob));
  json_.Key("bytes").BeginList();
  for (const char byte : logprob.token()) json_.Value(static_cast<uint8_t>(byte));
  json_.EndList();
}

void LogprobWriter::WriteTopByText(const v1::TokenLogprobs& scores) {
  if (!IsScored(scores)) {
    json_.Value(nullptr);
    return;
  }
  // Tokens that are parts of characters share a text. The likeliest keeps it.
  std::vector<std::string> written;
  const auto write = [&](const v1::Logprob& logprob) {
    std::string text = TokenText(logprob);
    if (std::ranges::count(written, text) > 0) return;
    json_.Field(text, Finite(logprob));
    written.push_back(std::move(text));
  };
  json_.BeginObject();
  std::ranges::for_each(scores.top(), write);
  write(scores.actual());
  json_.EndObject();
}

void LogprobWriter::WriteById(const v1::Logprob& logprob) {
  json_.Key(std::to_string(logprob.token_id())).BeginObject();
  json_.Field("logprob", Finite(logprob)).Field("rank", logprob.rank());
  json_.Field("decoded_token", TokenText(logprob)).EndObject();
}

std::string LogprobWriter::TokenText(const v1::Logprob& logprob) const {
  return tokens_as_ids_ ? "token_id:" + std::to_string(logprob.token_id())
                        : text::ToValidUtf8(logprob.token());
}

}  // namespace conclave::frontend
