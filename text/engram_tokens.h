// The smaller vocabulary in which DeepSeek V4.1's Engram tables hash their n-grams.
#pragma once

#include <cstdint>
#include <vector>

#include "text/tokenizer.h"

namespace conclave::text {

// One id for each of the tokenizer's. Tokens that differ only in case, accents, compatibility forms
// or spacing share one. Ids count from 0 in order of first appearance, so the largest is one less
// than the config's `engram_compressed_vocab_size` if the tokenizer is the model's own.
std::vector<int32_t> EngramTokenMap(const Tokenizer& tokenizer);

}  // namespace conclave::text
