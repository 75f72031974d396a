#pragma once

#include <chrono>
#include <string>

#include <absl/status/statusor.h>

#include "grammar/constraint.h"

namespace conclave::grammar {

inline constexpr std::chrono::seconds kLongestConversion{5};

// GrammarSource's work, in this process. XGrammar's converters take unbounded time, memory and
// stack on some small inputs, so a server calls this only in a child.
absl::StatusOr<std::string> Convert(const v1::Constraint& constraint,
                                    const Surroundings& surroundings);

}  // namespace conclave::grammar
