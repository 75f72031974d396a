// The status line and header fields of a response.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

namespace conclave::net {

// What a browser is told that a page may do.
struct CorsGrant {
  std::string origin;                            // empty if the page may do nothing
  std::optional<std::string> preflight_headers;  // in answer to a preflight request

  size_t held_bytes() const {
    return origin.size() + (preflight_headers ? preflight_headers->size() : 0);
  }
};

struct ResponseHead {
  int status;
  std::string_view content_type;
  std::optional<size_t> body_bytes;  // none for a stream
  bool chunks_streams;
  bool keep_alive;
  const CorsGrant& cors;
};

// Up to and including the empty line. No value may be longer than a request's header can be.
std::string Serialize(const ResponseHead& head);

}  // namespace conclave::net
