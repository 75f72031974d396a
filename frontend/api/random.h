// Random values that need not be secret. Any thread may ask for them.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace conclave::frontend {

uint64_t RandomBits();
// `prefix`, and then 32 hexadecimal digits.
std::string RandomId(std::string_view prefix);

}  // namespace conclave::frontend
