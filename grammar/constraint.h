// Checks what a client asks the output to match, and turns it into the source of a grammar.
#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include <absl/status/statusor.h>

#include "base/tiered_queue.h"

namespace conclave::v1 {
class Constraint;
}  // namespace conclave::v1

namespace conclave::grammar {

// For a schema, a regular expression, a grammar, a structural tag, or all choices together.
inline constexpr size_t kMaxConstraintBytes = 256 << 10;

// Structural tags. Either may be empty.
struct Surroundings {
  std::string opening;      // comes before the text that the constraint covers
  std::string alternative;  // may stand in place of both
};

// For the first line of main. It does not return if this process was spawned to convert. A program
// that never calls it converts in its own process, with no limit on memory.
void ConvertConstraintsIfAsked(int argc, char** argv);
// Spawns that process now, so that no request waits for it to load.
void PrepareToConvertConstraints();

// Gives control::Grammar's `source`. A constraint that is unset, malformed or too large is
// kInvalidArgument, with a reason that is fit for the client. This can take seconds, so keep it
// off the event loop. Any number of threads may call it at once.
// It is kCancelled if it had to yield.
absl::StatusOr<std::string> GrammarSource(
    const v1::Constraint& constraint, const Surroundings& surroundings = {},
    const TieredQueue::MustYield& must_yield = TieredQueue::NeverYield);
// The same, if that needs no conversion: recent sources and refusals are remembered.
std::optional<absl::StatusOr<std::string>> KnownGrammarSource(const v1::Constraint& constraint,
                                                              const Surroundings& surroundings);

}  // namespace conclave::grammar
