#include "net/bearer.h"

#include <absl/strings/match.h>
#include <openssl/crypto.h>

namespace conclave::net {

bool BearsSecret(std::string_view authorization, std::string_view secret) {
  constexpr std::string_view kScheme = "bearer ";
  return authorization.size() == kScheme.size() + secret.size() &&
         absl::EqualsIgnoreCase({authorization.data(), kScheme.size()}, kScheme.data()) &&
         CRYPTO_memcmp(authorization.data() + kScheme.size(), secret.data(), secret.size()) == 0;
}

std::optional<size_t> FindBorneKey(std::string_view authorization,
                                   std::span<const std::string> keys) {
  if (keys.empty()) return 0;
  for (size_t place = 0; place < keys.size(); ++place) {
    if (BearsSecret(authorization, keys[place])) return place;
  }
  return std::nullopt;
}

}  // namespace conclave::net
