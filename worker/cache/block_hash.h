#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>

namespace conclave::worker {

// Stands for all of a sequence's tokens up to the end of a block. It is a SHA-256, because a client
// who could make two prefixes collide would be served another client's context.
using BlockHash = std::array<uint8_t, 32>;

// What comes before the first block of every sequence in a control::Submit's `cache_scope`.
BlockHash HashScope(std::string_view scope);
BlockHash HashBlock(const BlockHash& previous, std::span<const int32_t> tokens);

}  // namespace conclave::worker
