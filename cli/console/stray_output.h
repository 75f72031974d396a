// Catches what libraries, the C runtime and child processes write past the log.
#pragma once

#include <functional>
#include <string_view>

namespace conclave::cli {

// From now until the process ends, each line that is written to `descriptor` goes to `on_line`
// instead, on a thread of its own. `on_line` must not write there, and is never destroyed. Takes at
// most two descriptors, before other threads start. Does nothing if the system has no pipe to give.
void DivertOutput(int descriptor, std::function<void(std::string_view)> on_line);

// Waits, for a second at most, until all that was written has been passed on. This is done at exit
// and in a crash too, whose last words matter most.
void FlushDivertedOutput();

}  // namespace conclave::cli
