#include "frontend/requests/vocabulary.h"

#include <algorithm>

namespace conclave::frontend {

std::vector<std::string> GrammarVocabulary(const text::Tokenizer& tokenizer, int32_t size,
                                           std::span<const int32_t> kept) {
  std::vector<std::string> vocabulary(size);
  for (int32_t token = 0; token < std::min(size, tokenizer.size()); ++token) {
    if (!tokenizer.IsSpecial(token) || std::ranges::binary_search(kept, token)) {
      vocabulary[token] = tokenizer.TokenBytes(token);
    }
  }
  return vocabulary;
}

}  // namespace conclave::frontend
