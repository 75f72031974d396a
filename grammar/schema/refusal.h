// How the code in this folder gives up. Like XGrammar, it throws, and runs only inside RunLimited.
#pragma once

#include <stdexcept>
#include <utility>

#include <fmt/format.h>

namespace conclave::grammar {

// The message is for the client, and names the keyword at fault.
template <typename... Args>
[[noreturn]] void RefuseSchema(fmt::format_string<Args...> format, Args&&... args) {
  throw std::invalid_argument(fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace conclave::grammar
