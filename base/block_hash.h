// The names of KV cache blocks, on which the workers and the router agree.
#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace conclave {

// Stands for all of a sequence's tokens up to the end of a block. It is a SHA-256, because a client
// who could make two prefixes collide would be served another client's context.
using BlockHash = std::array<uint8_t, 32>;
// A short form, for where a collision costs only time. It is odd.
using BlockId = uint64_t;

// What comes before the first block of every sequence in a control::Submit's `cache_scope`.
BlockHash HashScope(std::string_view scope);
BlockId IdOf(const BlockHash& hash);

struct BlockShape {
  int tokens = 0;
  int lookahead = 0;  // so many tokens after a block count as part of it

  int CountIn(std::span<const int32_t> sequence) const {
    return (static_cast<int>(sequence.size()) - lookahead) / tokens;
  }
};

// Appends to the hashes of a sequence's leading blocks until there are `count`.
void HashBlocks(const BlockHash& scope, std::span<const int32_t> sequence, BlockShape shape,
                int count, std::vector<BlockHash>& hashes);
// Those of all its whole blocks.
std::vector<BlockId> IdsOfBlocks(std::string_view scope, std::span<const int32_t> sequence,
                                 BlockShape shape);

}  // namespace conclave
