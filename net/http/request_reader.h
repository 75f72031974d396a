// Turns a connection's bytes into HTTP requests, one at a time. It touches no socket or clock.
#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "net/client_limits.h"
#include "net/http/http_server.h"

namespace conclave::net {

// What has been read of a request.
struct IncomingRequest {
  enum class Progress { kNothing, kPartOfHeader, kHeader, kWhole };

  Progress progress = Progress::kNothing;
  HttpRequest request;
  bool keep_alive = false;
  bool takes_chunks = false;
  bool expects_continue = false;
  std::string host;
  std::string origin;
  bool has_languages = false;   // Accept-Language
  bool has_fetch_mode = false;  // Sec-Fetch-Mode
  // In a browser's preflight request, what it means to send.
  std::string intended_method;
  std::string intended_headers;
};

class RequestReader {
 public:
  static std::unique_ptr<RequestReader> Create(SizeLimit largest_body);
  virtual ~RequestReader() = default;

  virtual void Append(std::string_view bytes) = 0;
  virtual size_t unparsed_bytes() const = 0;
  // The memory of those, and of the current request.
  virtual size_t held_bytes() const = 0;

  // Goes as far as the bytes allow, but not past the end of the current request. After a fault the
  // rest of the bytes mean nothing.
  virtual std::optional<HttpRefusal> Parse() = 0;
  virtual IncomingRequest& current() = 0;
  // Drops the current request.
  virtual void Next() = 0;
};

}  // namespace conclave::net
