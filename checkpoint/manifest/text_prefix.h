// Finds the text model among a checkpoint's tensors, whatever wraps it.
#pragma once

#include <string>
#include <vector>

#include "base/findings.h"
#include "checkpoint/files/safetensors.h"
#include "model/families.h"

namespace conclave::checkpoint {

// What precedes "embed_tokens" and "layers", such as "language_model.model.". The config's label
// only breaks a tie, and gets a warning if the tensors contradict it.
std::string FindTextPrefix(const TensorsByName& tensors, const model::Family& family,
                           bool is_labelled_multimodal, Findings& findings);

// Where the text model's neighbours may be, innermost first. "a.b." gives "a.b.", "a." and "".
std::vector<std::string> EnclosingPrefixes(std::string prefix);

}  // namespace conclave::checkpoint
