// Checks what a client asks the output to match, and turns it into the source of a grammar.
#pragma once

#include <cstddef>
#include <string>

#include <absl/status/statusor.h>

namespace conclave {

namespace v1 {
class Constraint;
}  // namespace v1

// For a schema, a regular expression, a grammar, a structural tag, or all choices together.
inline constexpr size_t kMaxConstraintBytes = 256 << 10;

// Structural tags. Either may be empty.
struct Surroundings {
  std::string opening;      // comes before the text that the constraint covers
  std::string alternative;  // may stand in place of both
};

// Gives control::Grammar's `source`. A constraint that is unset, malformed or too large is
// kInvalidArgument, with a reason that is fit for the client. This can take seconds, so keep it
// off the event loop. Any number of threads may call it at once.
absl::StatusOr<std::string> GrammarSource(const v1::Constraint& constraint,
                                          const Surroundings& surroundings = {});

}  // namespace conclave
