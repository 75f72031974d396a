// Tells the watchers of one connection's calls how each ended.
//
// It reads that from the frames, since many calls never reach a handler: those that the screen
// refuses, and those that gRPC does, such as for a message that is too large.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "net/rpc/header_fields.h"
#include "net/rpc/http2_frames.h"
#include "net/rpc/port_rules.h"

namespace conclave::net {

// Only the first end of a call counts.
class CallOutcomes {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // `rules` must outlive this.
  explicit CallOutcomes(const PortRules& rules) : rules_(rules) {}

  void Begin(uint32_t stream, const http2::Fields& fields, Time now);
  void End(uint32_t stream, absl::StatusCode code);
  void EndAll(absl::StatusCode code);
  // The caller has reset the stream, as it does at its deadline too.
  void OnCallerLeft(uint32_t stream, Time now);
  // Must be given all that gRPC sends, in order.
  void FromServer(const http2::FrameSplitter::Piece& piece);

 private:
  struct Call {
    CallWatcher watcher;
    Time nearly_due;  // shortly before its deadline
  };

  void OnServerHeader(uint32_t stream, std::string_view block);

  const PortRules& rules_;
  std::map<uint32_t, Call> calls_;
  std::optional<http2::FieldDecoder> decoder_{std::in_place};  // empty after an error
  std::string payload_;                                        // of a reset or a header block
  bool block_ends_stream_ = false;
};

}  // namespace conclave::net
