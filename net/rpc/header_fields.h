// HTTP/2's header fields, to and from HPACK (RFC 7541).
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

struct nghttp2_hd_inflater;  // NOLINT(readability-identifier-naming)

namespace conclave::net::http2 {

struct Field {
  std::string name;
  std::string value;
};
using Fields = std::vector<Field>;

// Of the first field with that name, or empty.
std::string_view ValueOf(const Fields& fields, std::string_view name);
// As HTTP/2 counts it, with 32 bytes more for each field.
size_t SizeOf(const Fields& fields);

// Uses no table and no Huffman code, so the block depends on no other.
std::string Encode(const Fields& fields);

// Must be given all of a connection's blocks, in order. It is of no use after an error.
class FieldDecoder {
 public:
  FieldDecoder();
  // Fails as ResourceExhausted as soon as the fields come to more than `max_size`. A name or value
  // of over 64 KiB is replaced by another of 64 KiB.
  absl::StatusOr<Fields> Decode(std::string_view block, size_t max_size);

 private:
  std::unique_ptr<nghttp2_hd_inflater, void (*)(nghttp2_hd_inflater*)> inflater_;
};

}  // namespace conclave::net::http2
