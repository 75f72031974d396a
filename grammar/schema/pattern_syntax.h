// Reads a JSON Schema's `pattern`, which is a regular expression as in ECMAScript.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "grammar/schema/automaton.h"

namespace conclave::grammar {

struct PatternNode {
  enum class Kind : uint8_t {
    kCharacter,
    kSequence,
    kChoice,
    kRepeat,
    kStart,
    kEnd,
    kAhead,
    kNotAhead
  };

  Kind kind = Kind::kSequence;
  std::vector<PatternNode> parts;  // one, for a repeat or a lookahead
  Characters characters;
  int64_t min = 0;
  int64_t max = 0;
};

// It also takes what Pydantic's users write: \A, \Z, (?P<name>) and a leading (?i) or (?s).
// Refuses lookbehinds, backreferences, word boundaries and all Unicode properties but the general
// categories.
PatternNode ParsePattern(std::string_view pattern);

[[noreturn]] void RefusePattern(std::string_view pattern, std::string_view reason);

}  // namespace conclave::grammar
