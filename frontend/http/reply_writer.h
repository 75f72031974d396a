// What differs between the HTTP APIs that generate: how a request is read, and its replies worded.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "conclave/v1/inference.pb.h"
#include "frontend/http/bodies.h"

namespace conclave::frontend {

inline constexpr std::string_view kKeepAliveComment = ": keep-alive\n\n";

// Serves one call, by Whole or else by the other methods. One thread at a time may use it.
class ReplyWriter {
 public:
  virtual ~ReplyWriter() = default;

  // Each of `choices` holds a whole output.
  virtual std::string Whole(std::span<const v1::GenerateReply> choices, const v1::Usage& usage) = 0;
  // The body of an error, while no stream has begun.
  virtual std::string Refusal(const absl::Status& error) const { return ErrorBody(error); }

  // These three give server-sent events. The first may give none.
  virtual std::string Events(const v1::GenerateReply& reply) = 0;
  virtual std::string KeepAlive() { return std::string(kKeepAliveComment); }
  virtual std::string ErrorEvents(const absl::Status& error) = 0;
};

// What a reader needs besides the body.
struct CallContext {
  std::string request_id;  // the X-Request-Id header, or empty
  std::string model_name;
};

struct HttpGeneration {
  v1::GenerateRequest request;  // its request_id is also the response's id
  bool stream = false;
  std::unique_ptr<ReplyWriter> writer;
  size_t writer_bytes = 0;  // what that keeps of the body
};

// `name` may be empty.
inline void AppendEvent(std::string_view name, std::string_view data, std::string& events) {
  constexpr size_t kFramingBytes = 16;
  events.reserve(events.size() + name.size() + data.size() + kFramingBytes);
  if (!name.empty()) events.append("event: ").append(name).append("\n");
  events.append("data: ").append(data).append("\n\n");
}

}  // namespace conclave::frontend
