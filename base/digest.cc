#include "base/digest.h"

#include <array>

#include <openssl/evp.h>

#include "base/status.h"

namespace conclave {

Digest::Digest(Algorithm algorithm) : context_(EVP_MD_CTX_new(), EVP_MD_CTX_free) {
  const EVP_MD* method = algorithm == Algorithm::kSha1 ? EVP_sha1() : EVP_sha256();
  CONCLAVE_CHECK(context_ && EVP_DigestInit_ex(context_.get(), method, nullptr) == 1);
}

void Digest::Add(std::string_view bytes) {
  CONCLAVE_CHECK(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()) == 1);
}

std::string Digest::Finish() {
  std::array<unsigned char, EVP_MAX_MD_SIZE> hash;
  unsigned size = 0;
  CONCLAVE_CHECK(EVP_DigestFinal_ex(context_.get(), hash.data(), &size) == 1);
  std::string text;
  for (unsigned i = 0; i < size; ++i) text += fmt::format("{:02x}", hash[i]);
  return text;
}

}  // namespace conclave
