#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace conclave::frontend {

// control::Welcome's vocabulary, for a model with `size` logits. A grammar may produce no special
// token, since the text would leave it out, except for those in `kept`, which is sorted.
std::vector<std::string> GrammarVocabulary(const text::Tokenizer& tokenizer, int32_t size,
                                           std::span<const int32_t> kept);

}  // namespace conclave::frontend
