// Reads what a caller sends on one HTTP/2 connection, and decides what gRPC gets to see of it.
//
// gRPC 1.51 reads a header of any size, in quadratic time, and buffers a call's whole message
// before a handler can look at its credentials. So each header is decoded here, within limits, and
// is judged and written anew. Other frames pass as they are, which leaves flow control to the two
// ends: once gRPC has been told that a call's input is over, it skips the data that still comes.
//
// It touches no socket or clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "coordinator/rpc/allowance.h"
#include "coordinator/rpc/header_fields.h"
#include "coordinator/rpc/http2_frames.h"
#include "coordinator/rpc/port_rules.h"

namespace conclave {

class CallScreen {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // `new_calls` is shared by all strangers of the port. It and `rules` must outlive this.
  CallScreen(const PortRules& rules, Allowance& new_calls, std::string peer, Time now);

  // Both append what gRPC is to read to `out`. After an error the connection must be closed.
  absl::Status FromCaller(std::string_view bytes, Time now, std::string& out);
  absl::Status CheckDeadlines(Time now, std::string& out);

  // What gRPC sends passes unchanged. It shows which calls have ended.
  void FromServer(std::string_view bytes);
  // Frames that tell the caller of an error above. None while gRPC is in the middle of one.
  std::string Farewell(const absl::Status& error) const;

  bool trusted() const { return trusted_; }
  // How many calls are open, if it is a stranger.
  size_t stranger_calls() const { return trusted_ ? 0 : calls_.size(); }
  const std::string& peer() const { return peer_; }

 private:
  struct Call {
    Verdict verdict;
    Time started;
    size_t bytes_left = SIZE_MAX;
    bool input_over = false;
  };
  using Piece = http2::FrameSplitter::Piece;

  absl::Status Take(const Piece& piece, Time now, std::string& out);
  absl::Status BeginFrame(const http2::FrameHeader& header, Time now);
  void PassData(const Piece& piece, std::string& out);
  absl::Status EndFrame(const http2::FrameHeader& header, std::string_view payload, Time now,
                        std::string& out);
  absl::Status EndHeaderBlock(Time now, std::string& out);
  absl::Status OpenCall(const http2::FrameHeader& header, http2::Fields fields, Time now,
                        std::string& out);
  absl::Status CountCall(Time now);
  void EndInput(uint32_t stream, std::string& out);
  absl::Status Charge(size_t units, Time now);
  absl::Status CheckStranger(Time now) const;

  const PortRules& rules_;
  Allowance& new_calls_;
  const std::string peer_;
  bool trusted_ = false;
  Allowance traffic_;   // while it is a stranger
  Allowance resets_;    // on a port that is open to all
  int calls_made_ = 0;  // while it was a stranger
  Time last_admitted_;

  std::string_view preface_left_ = http2::kPreface;
  http2::FrameSplitter caller_frames_;
  Time frame_started_;   // or the header block
  std::string payload_;  // of the current frame, unless that is DATA
  bool passing_data_ = false;
  std::string after_data_;  // frames for gRPC that must wait for the current one to end

  http2::FieldDecoder decoder_;
  http2::FrameHeader block_header_;
  int block_frames_ = 0;  // 0 outside a header block
  std::string block_;

  uint32_t last_stream_ = 0;
  // All of a stranger's calls. Of a trusted connection's, those whose limited input is not over.
  std::map<uint32_t, Call> calls_;

  http2::FrameSplitter server_frames_;
  bool server_can_be_interrupted_ = false;  // after its first frame, and outside a header block
};

}  // namespace conclave
