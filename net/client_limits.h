// The limits that the HTTP and gRPC ports share. docs/security.md lists them all.
#pragma once

#include <chrono>
#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include "base/memory_budget.h"
#include "base/printable.h"

namespace conclave::net {

// An HTTP header, or a gRPC call's metadata.
inline constexpr int kMaxHeaderBytes = 64 << 10;
// An HTTP body, or a gRPC message.
inline constexpr int kMaxRequestBytes = 32 << 20;
// Messages, parts, tools, prompts and strings, in all the lists of a request. Each may be two bytes
// long as it is sent, and takes up to kBytesOfAnItem once it is parsed.
inline constexpr size_t kMaxRequestItems = 1 << 16;
inline constexpr size_t kBytesOfAnItem = 256;

// Log-probabilities can run to hundreds of megabytes. A reply that holds more than this is written
// out and freed off the event loop.
inline constexpr size_t kMostBytesOnTheLoop = 1 << 20;

inline constexpr size_t kMaxUnreadBytes = 16 << 20;

// How large a body or a message may be.
struct SizeLimit {
  std::string Describe() const { return PrintableBytes(bytes).append(origin); }

  size_t bytes = 0;
  std::string_view origin = {};  // a literal that follows the size, if a setting decides it
};

// Tells when a client has stopped keeping up with its stream. One reply may be larger than the
// limit, as a long prompt's log-probabilities are, so the backlog must also last.
class BacklogWatch {
 public:
  // To be asked before each addition to the stream. `memory` is a charge of its request.
  bool FellBehind(size_t unread_bytes, const MemoryCharge& memory) {
    if (unread_bytes <= (memory.HasRoomForReplies() ? kMaxUnreadBytes : kAlwaysAllowedBytes)) {
      over_since_.reset();
      return false;
    }
    const auto now = std::chrono::steady_clock::now();
    if (!over_since_) over_since_ = now;
    return now - *over_since_ > kGrace;
  }

 private:
  static constexpr std::chrono::seconds kGrace{3};
  static constexpr size_t kAlwaysAllowedBytes = 64 << 10;

  std::optional<std::chrono::steady_clock::time_point> over_since_;
};

}  // namespace conclave::net
