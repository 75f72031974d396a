#pragma once

#include <string_view>

namespace conclave {

// Such as "0.1.0".
std::string_view Version();
// The linker's hash of this program, as bytes. Two builds that differ at all have different ones.
std::string_view BuildId();

}  // namespace conclave
