// A mask has a bit for each token, which is set if the token is allowed.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

namespace conclave::grammar {

inline uint32_t BitOf(int32_t token) { return uint32_t{1} << token % 32; }

inline bool Allows(std::span<const uint32_t> mask, int32_t token) {
  return (mask[token / 32] & BitOf(token)) != 0;
}
inline bool AllowsAny(std::span<const uint32_t> mask) {
  return std::ranges::any_of(mask, [](uint32_t word) { return word != 0; });
}
inline void Allow(std::span<uint32_t> mask, int32_t token) { mask[token / 32] |= BitOf(token); }
inline void Forbid(std::span<uint32_t> mask, int32_t token) { mask[token / 32] &= ~BitOf(token); }

}  // namespace conclave::grammar
