// Requests through libcurl.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/hub/settings.h"

namespace conclave::checkpoint {

struct HttpRequest {
  std::string url;
  bool is_head = false;
  std::string form;  // if not empty, it is posted, and no redirect is followed
  // A server may ignore these and send everything. An end of 0 is the resource's own.
  uint64_t first_byte = 0;
  uint64_t end_byte = 0;
  std::chrono::seconds timeout{};  // on silence, not on the whole transfer
  // Gets each piece of a successful reply, with its offset in the whole resource.
  std::function<absl::Status(uint64_t offset, std::string_view bytes)> on_body;
  // Called at least once a second, if it is not null.
  std::function<absl::Status()> on_tick;
};

struct HttpReply {
  int status = 0;
  std::string error_code;  // the hub's X-Error-Code
  std::string link;
  // How long the server has asked to be left alone, by RateLimit or Retry-After.
  std::optional<std::chrono::seconds> wait;
  // About a file, as its redirect describes it, or else the last reply. Empty when not given.
  std::string commit;
  std::string etag;
  std::string size;
};

// Keeps its connections between requests. For one thread.
class HttpClient {
 public:
  // `settings` must outlive the client.
  explicit HttpClient(const HubSettings& settings);

  // Follows redirects, but sends the token only to the first URL's scheme, host and port. An error
  // is a callback's, or kUnavailable when the connection failed, stalled or ended early.
  absl::StatusOr<HttpReply> Send(const HttpRequest& request);

 private:
  const HubSettings& settings_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

// Percent-encodes all but letters, digits, "-._~" and the characters in `kept`.
std::string UrlEncoded(std::string_view text, std::string_view kept = "");

}  // namespace conclave::checkpoint
