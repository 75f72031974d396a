#include "worker/cache/block_hash.h"

#include <string>

#include <openssl/sha.h>

#include "base/status.h"

namespace conclave::worker {

BlockHash HashScope(std::string_view scope) {
  BlockHash hash;
  CONCLAVE_CHECK(SHA256(reinterpret_cast<const uint8_t*>(scope.data()), scope.size(), hash.data()));
  return hash;
}

BlockHash HashBlock(const BlockHash& previous, std::span<const int32_t> tokens) {
  std::string bytes(previous.begin(), previous.end());
  bytes.append(reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes());
  return HashScope(bytes);
}

}  // namespace conclave::worker
