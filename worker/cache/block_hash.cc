#include "worker/cache/block_hash.h"

// OpenSSL 3.0's EVP interface allocates for every digest, which a steady step must not.
#define OPENSSL_SUPPRESS_DEPRECATED
#include <openssl/sha.h>

#include "base/status.h"

namespace conclave::worker {

BlockHash HashScope(std::string_view scope) {
  BlockHash hash;
  CONCLAVE_CHECK(SHA256(reinterpret_cast<const uint8_t*>(scope.data()), scope.size(), hash.data()));
  return hash;
}

BlockHash HashBlock(const BlockHash& previous, std::span<const int32_t> tokens) {
  SHA256_CTX context;
  BlockHash hash;
  CONCLAVE_CHECK(SHA256_Init(&context) &&
                 SHA256_Update(&context, previous.data(), previous.size()) &&
                 SHA256_Update(&context, tokens.data(), tokens.size_bytes()) &&
                 SHA256_Final(hash.data(), &context));
  return hash;
}

}  // namespace conclave::worker
