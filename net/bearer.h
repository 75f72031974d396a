#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace conclave::net {

// Whether an Authorization header is "Bearer SECRET". Its time shows only the secret's length.
bool BearsSecret(std::string_view authorization, std::string_view secret);
// The place of the first key that the header bears. With no keys, every header gives 0.
std::optional<size_t> FindBorneKey(std::string_view authorization,
                                   std::span<const std::string> keys);

}  // namespace conclave::net
