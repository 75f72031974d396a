// Sends one call's replies to an HTTP client, whole or as server-sent events.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "coordinator/event_loop.h"
#include "coordinator/http/completion_writer.h"
#include "coordinator/http/http_server.h"

namespace conclave {

// A stream's status line waits a little for the first token, so that a call that fails gets the
// status of its error. A longer wait is filled with comments, and an error after those is an event.
class CompletionResponse {
 public:
  CompletionResponse(const OpenAiRequest& request, const std::string& model_name,
                     std::shared_ptr<HttpResponder> responder, EventLoop& loop);

  // The request has passed its checks, so its status line need not wait much longer.
  void OnAccepted();
  // A ReplyHandler.
  void OnReply(absl::StatusOr<v1::GenerateReply> reply);

 private:
  void Collect(v1::GenerateReply reply);
  void Stream(const v1::GenerateReply& reply);
  void Fail(const absl::Status& error);
  void SendEvent(std::string_view data);
  void EndStream(int outcome);

  ResponseOptions options_;
  CompletionWriter writer_;
  std::shared_ptr<HttpResponder> responder_;
  EventLoop& loop_;
  // Shared with the task that sends the comments, which may outlive this.
  std::shared_ptr<bool> streaming_ = std::make_shared<bool>(false);
  std::vector<v1::GenerateReply> collected_;  // by index
};

}  // namespace conclave
