#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace conclave {

// A hash that is fed in pieces.
class Digest {
 public:
  enum class Algorithm : uint8_t { kSha1, kSha256 };

  explicit Digest(Algorithm algorithm);

  void Add(std::string_view bytes);
  // In lower-case hexadecimal. Nothing may be added afterwards.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

}  // namespace conclave
