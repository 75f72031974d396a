// Rewrites the earlier calls of a chat, for templates that tie them to their results in their own
// ways.
#pragma once

#include <vector>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

// Kimi's templates show a call's id in place of its name, so each becomes "functions.NAME:N".
void NameToolsInCallIds(std::vector<v1::ChatMessage>& messages);

// gpt-oss's template shows one call of a message, takes a result to be the latest call's, and shows
// text beside a call only as reasoning. So each call gets a message, which its result follows.
void SeparateCalls(std::vector<v1::ChatMessage>& messages);

}  // namespace conclave::frontend
