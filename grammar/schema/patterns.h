// The texts that a `pattern` or a `format` allows.
#pragma once

#include <optional>
#include <string_view>

#include "grammar/schema/automaton.h"

namespace conclave::grammar {

// The pattern may match anywhere in a text, unless it has anchors.
Automaton TextsMatching(std::string_view pattern);

// Nothing for a format that is not known, which JSON Schema makes an annotation.
std::optional<Automaton> TextsOfFormat(std::string_view format);

}  // namespace conclave::grammar
