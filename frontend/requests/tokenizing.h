// Between a client's text and tokens. It is slow, and touches no shared state but the memory of the
// thread's request.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/types/span.h>

#include "base/memory_budget.h"
#include "conclave/v1/inference.pb.h"
#include "frontend/requests/served_model.h"

namespace conclave::frontend {

struct RenderedChat {
  std::string prompt;
  MemoryCharge memory;  // covers the prompt, and the trees that are still to be made of the tools
  size_t bytes_of_tools = 0;
  bool is_escaped = false;
};

// How a prompt's text is encoded.
struct Encoding {
  bool add_special_tokens = false;
  bool is_escaped = false;  // see Tokenizer::Escape
};

// If it `must_fit` the context, a chat that is far too long for it is refused before it is
// rendered.
absl::StatusOr<RenderedChat> RenderWithinLimits(const v1::Chat& chat, const ServedModel& model,
                                                int max_model_len, bool must_fit);

// Tokenizing takes time and memory that other requests need, so text that is far too long for the
// context is refused unread. If only its `last` tokens are wanted, just its end is read, and the
// result has more tokens than that.
absl::StatusOr<std::vector<int32_t>> EncodePrompt(const text::Tokenizer& tokenizer,
                                                  std::string_view text, Encoding encoding,
                                                  int max_model_len,
                                                  std::optional<int32_t> last = std::nullopt);
// Cuts a longer prompt from its start, down to `length` tokens. Those that the tokenizer added
// stay, if they fit: many models are lost without their start token.
void TruncatePrompt(const text::Tokenizer& tokenizer, bool has_added_tokens, int32_t length,
                    std::vector<int32_t>& tokens);
// Special tokens are spelt out.
absl::StatusOr<std::string> DecodePrompt(const text::Tokenizer& tokenizer,
                                         absl::Span<const int32_t> tokens);

// These add to `memory` what the reply takes, as a message and in the form in which it is sent.
absl::StatusOr<v1::TokenizeReply> Answer(const v1::TokenizeRequest& request,
                                         const ServedModel& model, int max_model_len,
                                         MemoryCharge& memory);
absl::StatusOr<v1::DetokenizeReply> Answer(const v1::DetokenizeRequest& request,
                                           const ServedModel& model, int max_model_len,
                                           MemoryCharge& memory);

}  // namespace conclave::frontend
