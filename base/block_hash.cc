#include "base/block_hash.h"

#include <algorithm>
#include <cstring>
#include <string>

#include <openssl/sha.h>

#include "base/status.h"

namespace conclave {

BlockHash HashScope(std::string_view scope) {
  BlockHash hash;
  CONCLAVE_CHECK(SHA256(reinterpret_cast<const uint8_t*>(scope.data()), scope.size(), hash.data()));
  return hash;
}

BlockId IdOf(const BlockHash& hash) {
  BlockId id = 0;
  std::memcpy(&id, hash.data(), sizeof id);
  return id | 1;
}

void HashBlocks(const BlockHash& scope, std::span<const int32_t> sequence, BlockShape shape,
                int count, std::vector<BlockHash>& hashes) {
  std::string bytes;
  while (std::ssize(hashes) < count) {
    const BlockHash& previous = hashes.empty() ? scope : hashes.back();
    const std::span<const int32_t> block =
        sequence.subspan(hashes.size() * shape.tokens, shape.tokens + shape.lookahead);
    bytes.assign(previous.begin(), previous.end());
    bytes.append(reinterpret_cast<const char*>(block.data()), block.size_bytes());
    hashes.push_back(HashScope(bytes));
  }
}

std::vector<BlockId> IdsOfBlocks(std::string_view scope, std::span<const int32_t> sequence,
                                 BlockShape shape) {
  std::vector<BlockHash> hashes;
  HashBlocks(HashScope(scope), sequence, shape, shape.CountIn(sequence), hashes);
  std::vector<BlockId> ids(hashes.size());
  std::ranges::transform(hashes, ids.begin(), IdOf);
  return ids;
}

}  // namespace conclave
