// Proves that a tokenizer's stages suit its vocabulary.
#pragma once

#include <absl/status/status.h>

#include "text/bpe/decoder.h"
#include "text/bpe/model.h"
#include "text/bpe/normalizer.h"
#include "text/bpe/pre_tokenizer.h"

namespace conclave::text::bpe {

// Encodes and decodes a few samples. Each that the vocabulary has the tokens for must come back as
// the normalizer leaves it, apart from spaces at its ends. The error shows what came back instead.
absl::Status ProveRoundTrip(const Normalizer& normalizer, const PreTokenizer& pre_tokenizer,
                            const Model& model, const Decoder& decoder);

}  // namespace conclave::text::bpe
