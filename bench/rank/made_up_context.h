// Streams that begin to decode at a long context, with no prefill, which would take most of a
// benchmark's time.
#pragma once

#include <absl/status/status.h>

#include "worker/engine.h"

namespace conclave::worker {

// Gives every page of the KV cache random values, which are small and finite.
absl::Status MakeUpCache(Engine& engine);

struct MadeUpStreams {
  int count = 0;
  int context = 0;
  int max_tokens = 0;
};

// Replaces the scheduler's sequences with these, whose prompts count as computed. They must all
// advance by the same number of rows in a step, which is the settings' affair. A new StepLoop
// takes them from there.
absl::Status StartStreams(const MadeUpStreams& streams, Engine& engine);

}  // namespace conclave::worker
