// What a choice holds, here and on its rank. bench/request_memory.py compares these figures with
// what the processes take.
#pragma once

#include <cstddef>
#include <cstdint>

#include "conclave/v1/inference.pb.h"
#include "frontend/requests/choice.h"

namespace conclave::frontend {

// A token of output is in the coordinator's list and in the rank's, and each doubles as it grows.
inline constexpr size_t kBytesOfAnOutputToken = 4 * sizeof(int32_t);

// For choices that have the same prompt. `settings_bytes` is what a copy of their settings takes.
ChoiceBytes BytesOf(const Choice& choice, size_t settings_bytes, int vocabulary_size);

// What a reply takes as a message and, at the same time, in the form in which it is sent.
size_t BytesOf(const v1::GenerateReply& reply);

}  // namespace conclave::frontend
