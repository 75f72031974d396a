// Cuts a chat of many items into small chats, so that its length can be judged in little memory.
#pragma once

#include <functional>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

// `frame` is a chat with what the template writes again for every slice, such as a default system
// message. Returns whether to go on.
using SliceVisitor = std::function<bool(const v1::Chat& slice, const v1::Chat& frame)>;

// Each tool, message, part and call is in one slice. What a template may drop from an earlier turn,
// such as reasoning, is in none.
void ForEachSlice(const v1::Chat& chat, const SliceVisitor& visit);

}  // namespace conclave::frontend
