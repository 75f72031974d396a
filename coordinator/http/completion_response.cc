#include "coordinator/http/completion_response.h"

#include <chrono>
#include <utility>

#include <fmt/core.h>

#include "coordinator/http/bodies.h"

namespace conclave {
namespace {

// Most requests have their first token by then, and send it in one write with their headers.
constexpr std::chrono::milliseconds kLongestWaitForHeaders{1000};

void Append(v1::GenerateReply reply, v1::GenerateReply& whole) {
  whole.mutable_text()->append(reply.text());
  whole.mutable_reasoning()->append(reply.reasoning());
  for (v1::ToolCall& piece : *reply.mutable_tool_calls()) {
    if (piece.index() < whole.tool_calls_size()) {
      whole.mutable_tool_calls(piece.index())->mutable_arguments()->append(piece.arguments());
    } else {
      *whole.add_tool_calls() = std::move(piece);
    }
  }
  // Merging would replace the strings and repeat the calls.
  reply.clear_text();
  reply.clear_reasoning();
  reply.clear_tool_calls();
  whole.MergeFrom(reply);
}

void BeginOnce(bool& streaming, HttpResponder& responder) {
  if (!std::exchange(streaming, true)) responder.BeginStream("text/event-stream");
}

}  // namespace

CompletionResponse::CompletionResponse(const OpenAiRequest& request, const std::string& model_name,
                                       std::shared_ptr<HttpResponder> responder, EventLoop& loop)
    : options_(request.response),
      writer_(request.response, request.generate.request_id(), model_name),
      responder_(std::move(responder)),
      loop_(loop) {
  if (!options_.stream) return;
  // The responder holds the task, so it is alive whenever that runs.
  responder_->OnSilence([streaming = streaming_, responder = responder_.get()] {
    BeginOnce(*streaming, *responder);
    responder->Stream(": keep-alive\n\n");
  });
}

void CompletionResponse::OnAccepted() { responder_->BreakSilenceWithin(kLongestWaitForHeaders); }

void CompletionResponse::OnReply(absl::StatusOr<v1::GenerateReply> reply) {
  if (!reply.ok()) return Fail(reply.status());
  options_.stream ? Stream(*reply) : Collect(*std::move(reply));
}

void CompletionResponse::Collect(v1::GenerateReply reply) {
  const int index = reply.index();
  if (index >= std::ssize(collected_)) collected_.resize(index + 1);
  Append(std::move(reply), collected_[index]);
  if (!collected_[index].has_total_usage()) return;
  // With log-probabilities the body can run to many megabytes.
  loop_.Offload([writer = writer_, choices = std::move(collected_), index, responder = responder_] {
    return [responder, body = writer.Whole(choices, choices[index].total_usage())] {
      responder->Respond(200, kJsonType, body);
    };
  });
}

void CompletionResponse::Stream(const v1::GenerateReply& reply) {
  BeginOnce(*streaming_, *responder_);
  for (const std::string& chunk : writer_.OpenChoicesBefore(reply.index())) SendEvent(chunk);
  SendEvent(writer_.Chunk(reply));
  if (!reply.has_total_usage()) return;
  if (options_.include_usage) SendEvent(writer_.UsageChunk(reply.total_usage()));
  EndStream(200);
}

void CompletionResponse::Fail(const absl::Status& error) {
  if (!*streaming_) return responder_->Respond(HttpStatusOf(error), kJsonType, ErrorBody(error));
  SendEvent(ErrorBody(error));
  EndStream(HttpStatusOf(error));
}

void CompletionResponse::SendEvent(std::string_view data) {
  responder_->Stream(fmt::format("data: {}\n\n", data));
}

void CompletionResponse::EndStream(int outcome) {
  SendEvent("[DONE]");
  responder_->EndStream(outcome);
}

}  // namespace conclave
