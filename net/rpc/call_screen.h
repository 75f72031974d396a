// Reads what a caller sends on one HTTP/2 connection, and decides what gRPC gets to see of it.
//
// gRPC 1.51 reads a header of any size, in quadratic time, and buffers a call's whole message
// before a handler can look at its credentials. So each header is decoded here, within limits, and
// is judged and written anew. Other frames pass, data in the pieces in which it comes, which leaves
// flow control to the two ends: gRPC skips the data of a call that it does not know, or whose input
// it takes to be over. A call that is refused is answered here, between gRPC's frames, and costs
// gRPC nothing.
//
// It touches no socket or clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <absl/status/status.h>

#include "net/rpc/call_limits.h"
#include "net/rpc/call_outcomes.h"
#include "net/rpc/header_fields.h"
#include "net/rpc/http2_frames.h"
#include "net/rpc/message_meter.h"
#include "net/rpc/port_rules.h"
#include "net/rpc/refusals.h"
#include "net/uploads.h"

namespace conclave::net {

// What the screens of one port count together.
struct PortLoad {
  CallLoad calls;  // those without credentials
  Allowance new_stranger_calls{2048, std::chrono::milliseconds(1)};
  int large_headers = 0;             // that are still arriving
  std::shared_ptr<Uploads> uploads;  // null if the rules have no budget
};

class CallScreen {
 public:
  using Time = std::chrono::steady_clock::time_point;

  // Must call Refuse, for a message that has to make room for others.
  using OnCrowdedOut = std::function<void(uint32_t stream, const absl::Status&)>;

  // `rules` and `port` must outlive this.
  CallScreen(const PortRules& rules, PortLoad& port, std::string peer, Time now,
             OnCrowdedOut on_crowded_out);

  // These append what gRPC is to read to `out`. After an error the connection must be closed.
  absl::Status FromCaller(std::string_view bytes, Time now, std::string& out);
  // To be called once a second.
  absl::Status Tick(Time now, std::string& out);
  // These two end a call that gRPC has been given, the second with a status of its own.
  void Evict(uint32_t stream, std::string& out);
  void Refuse(uint32_t stream, const absl::Status& why, std::string& out);

  // These append what the caller is to read. What gRPC sends passes unchanged, and shows which
  // calls have ended. Nothing is added to it in the middle of a frame.
  void FromServer(std::string_view bytes, std::string& out);
  void TellRefusals(std::string& out);
  void TellError(const absl::Status& error, std::string& out) const;

  // Gives back its share of the port's load, once gRPC's side of the connection is closed. The
  // calls that are open end with `why`.
  void Close(absl::StatusCode why);

  // The calls without credentials that have taken a thread of gRPC's since this was last asked.
  std::vector<uint32_t> TakeThreadCalls() { return std::exchange(thread_calls_, {}); }
  bool IsOpen(uint32_t stream) const { return calls_.contains(stream); }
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
    size_t load = 0;  // 0 if it has credentials
    bool replied = false;
    std::unique_ptr<MessageMeter> meter;
    std::unique_ptr<Upload> upload;  // while a message is unfinished
  };
  using Piece = http2::FrameSplitter::Piece;

  absl::Status Take(const Piece& piece, Time now, std::string& out);
  absl::Status BeginFrame(const http2::FrameHeader& header, Time now);
  absl::Status BeginPartOfBlock(const http2::FrameHeader& header);
  void PassData(const Piece& piece, std::string& out);
  absl::Status Measure(Call& call, const Piece& piece);
  absl::Status EndFrame(const http2::FrameHeader& header, std::string_view payload, Time now,
                        std::string& out);
  absl::Status EndHeaderBlock(Time now, std::string& out);
  void DropBlock();
  absl::Status OpenCall(const http2::FrameHeader& header, http2::Fields fields, Time now,
                        std::string& out);
  absl::Status Admit(const Call& call);
  void EndInput(uint32_t stream, std::string& out);
  void NoteServerFrame(const http2::FrameHeader& header);
  void Forget(uint32_t stream);
  absl::Status Charge(size_t units, Time now);
  absl::Status CheckStranger(Time now) const;
  size_t max_header_bytes() const;
  bool can_interrupt_server() const { return server_at_rest_ && server_frames_.between_frames(); }

  const PortRules& rules_;
  PortLoad& port_;
  const std::string peer_;
  const OnCrowdedOut on_crowded_out_;
  bool trusted_ = false;
  Allowance traffic_;  // while it is a stranger
  CallLoad load_;
  int calls_made_ = 0;  // without credentials, as far as they are free
  int owed_acks_ = 0;   // by gRPC, for pings and settings
  Time last_admitted_;

  std::string_view preface_left_ = http2::kPreface;
  http2::FrameSplitter caller_frames_;
  Time frame_started_;   // or the header block
  std::string payload_;  // of the current frame, unless that is DATA

  http2::FieldDecoder decoder_;
  http2::FrameHeader block_header_;
  int block_frames_ = 0;  // 0 outside a header block
  std::string block_;
  bool block_is_large_ = false;

  uint32_t last_stream_ = 0;
  std::map<uint32_t, Call> calls_;  // that gRPC has been given, and neither side has ended
  std::vector<uint32_t> thread_calls_;
  Refusals refusals_;
  CallOutcomes outcomes_{rules_};

  http2::FrameSplitter server_frames_;
  bool server_at_rest_ = false;  // after its first frame, and outside a header block
};

}  // namespace conclave::net
