// Sends one call's replies to an HTTP client, whole or as server-sent events.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "base/memory_budget.h"
#include "frontend/http/reply_writer.h"
#include "net/event_loop.h"
#include "net/http/http_server.h"

namespace conclave::frontend {

// A stream's status line waits a little for the first token, so that a call that fails gets the
// status of its error. A longer wait is filled with keep-alives, and an error after those is an
// event.
class CompletionResponse : public std::enable_shared_from_this<CompletionResponse> {
 public:
  CompletionResponse(std::unique_ptr<ReplyWriter> writer, bool stream,
                     std::shared_ptr<net::HttpResponder> responder, net::EventLoop& loop,
                     MemoryCharge writer_memory);

  // `cancel` ends the call, if its client leaves or there is no room for its replies.
  void Follow(std::function<void()> cancel);
  // The request has passed its checks, so its status line need not wait much longer.
  void OnAccepted();
  // A ReplyHandler.
  void OnReply(absl::StatusOr<v1::GenerateReply> reply);

 private:
  void Collect(v1::GenerateReply reply);
  void Stream(v1::GenerateReply reply);
  void StreamHeldOffLoop();
  void Send(std::string events, bool last);
  void Fail(const absl::Status& error);
  void DropHeld();
  // Gives the held replies to `write` on another thread, and frees them there.
  void WriteHeld(std::function<std::string(const std::vector<v1::GenerateReply>&)> write,
                 std::function<void(std::string)> then);

  const std::unique_ptr<ReplyWriter> writer_;
  const MemoryCharge writer_memory_;
  const bool stream_;
  std::shared_ptr<net::HttpResponder> responder_;
  net::EventLoop& loop_;
  bool streaming_ = false;
  std::function<void()> cancel_;
  // Each choice's whole reply, by index. In a stream, the replies that wait for their turn.
  std::vector<v1::GenerateReply> held_;
  MemoryCharge memory_;   // of `held_`
  bool writing_ = false;  // another thread has `writer_`
  absl::Status error_;    // that waits for that thread
};

}  // namespace conclave::frontend
