// Turns generated tokens into text as they arrive.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/tokenizer.h"

namespace conclave::text {

// Replaces each ill-formed sequence with U+FFFD, as Python's errors="replace" does.
std::string ToValidUtf8(std::string_view bytes);

// The pieces that it returns are valid UTF-8. Joined, they are ToValidUtf8 of all the tokens'
// bytes. It holds back only what could still become a character.
class Detokenizer {
 public:
  struct Options {
    bool skip_special_tokens = true;
    // True for a chat reply and false for a completion, which continues its prompt. See
    // Tokenizer::OpeningBytes.
    bool starts_text = false;
    // Special tokens that are never skipped, in rising order.
    std::vector<int32_t> kept_tokens;
  };

  // `tokenizer` must outlive this object.
  Detokenizer(const Tokenizer& tokenizer, Options options)
      : tokenizer_(&tokenizer), options_(std::move(options)) {}

  // Returns the text that is now final.
  std::string Push(int32_t token);
  // Returns what was held back, when generation ends.
  std::string Flush();

 private:
  bool Skips(int32_t token) const;

  const Tokenizer* tokenizer_;
  Options options_;  // `starts_text` holds until the first text
  std::string incomplete_character_;
};

}  // namespace conclave::text
