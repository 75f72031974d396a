#include "frontend/http/completion_response.h"

#include <chrono>
#include <string_view>
#include <utility>

#include "frontend/http/bodies.h"
#include "frontend/requests/choice_memory.h"
#include "net/client_limits.h"

namespace conclave::frontend {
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
  if (!reply.prompt_logprobs().empty()) {
    whole.mutable_prompt_logprobs()->Swap(reply.mutable_prompt_logprobs());
  }
  whole.MergeFrom(reply);
}

}  // namespace

CompletionResponse::CompletionResponse(std::unique_ptr<ReplyWriter> writer, bool stream,
                                       std::shared_ptr<net::HttpResponder> responder,
                                       net::EventLoop& loop, MemoryCharge writer_memory)
    : writer_(std::move(writer)),
      writer_memory_(std::move(writer_memory)),
      stream_(stream),
      responder_(std::move(responder)),
      loop_(loop),
      memory_(writer_memory_.Another()) {}

void CompletionResponse::Follow(std::function<void()> cancel) {
  cancel_ = std::move(cancel);
  responder_->OnAbandoned([weak = weak_from_this()] {
    const std::shared_ptr<CompletionResponse> self = weak.lock();
    if (!self) return;
    self->cancel_();
    self->DropHeld();
  });
  if (!stream_) return;
  responder_->OnSilence([weak = weak_from_this()] {
    const std::shared_ptr<CompletionResponse> self = weak.lock();
    if (!self) return;
    self->Send(self->writing_ ? std::string(kKeepAliveComment) : self->writer_->KeepAlive(),
               /*last=*/false);
  });
}

void CompletionResponse::OnAccepted() { responder_->BreakSilenceWithin(kLongestWaitForHeaders); }

void CompletionResponse::OnReply(absl::StatusOr<v1::GenerateReply> reply) {
  if (!reply.ok()) return Fail(reply.status());
  stream_ ? Stream(*std::move(reply)) : Collect(*std::move(reply));
}

void CompletionResponse::Collect(v1::GenerateReply reply) {
  const int index = reply.index();
  // One choice's text is bounded by the context, and is all that an ordinary request gathers.
  if (index == 0 && reply.logprobs().empty()) {
    memory_.Set(memory_.bytes() + BytesOf(reply));
  } else if (const absl::Status room = memory_.TakeForReply(BytesOf(reply)); !room.ok()) {
    cancel_();
    return Fail(room);
  }
  if (index >= std::ssize(held_)) held_.resize(index + 1);
  Append(std::move(reply), held_[index]);
  if (!held_[index].has_total_usage()) return;
  WriteHeld(
      [this, index](const auto& choices) {
        return writer_->Whole(choices, choices[index].total_usage());
      },
      [this](std::string body) { responder_->Respond(200, kJsonType, std::move(body)); });
}

void CompletionResponse::Stream(v1::GenerateReply reply) {
  const size_t bytes = BytesOf(reply);
  if (!writing_ && bytes <= net::kMostBytesOnTheLoop)
    return Send(writer_->Events(reply), reply.has_total_usage());
  memory_.Set(memory_.bytes() + sizeof(reply) + bytes);
  held_.push_back(std::move(reply));
  if (!writing_) StreamHeldOffLoop();
}

void CompletionResponse::StreamHeldOffLoop() {
  writing_ = true;
  WriteHeld(
      [this](const auto& replies) {
        std::string events = writer_->Events(replies.front());
        for (size_t index = 1; index < replies.size(); ++index)
          events += writer_->Events(replies[index]);
        return events;
      },
      [this, last = held_.back().has_total_usage()](std::string events) {
        writing_ = false;
        Send(std::move(events), last);
        if (!held_.empty()) return StreamHeldOffLoop();
        if (!error_.ok()) Fail(error_);
      });
}

void CompletionResponse::Send(std::string events, bool last) {
  if (!std::exchange(streaming_, true)) responder_->BeginStream("text/event-stream");
  if (!events.empty()) responder_->Stream(std::move(events));
  if (last) responder_->EndStream(200);
}

void CompletionResponse::Fail(const absl::Status& error) {
  if (writing_) {
    error_ = error;
    return;
  }
  DropHeld();
  if (!streaming_)
    return responder_->Respond(HttpStatusOf(error), kJsonType, writer_->Refusal(error));
  responder_->Stream(writer_->ErrorEvents(error));
  responder_->EndStream(HttpStatusOf(error));
}

void CompletionResponse::DropHeld() {
  if (held_.empty()) return;
  WriteHeld([](const auto& /*replies*/) { return std::string(); },
            [](const std::string& /*text*/) {});
}

void CompletionResponse::WriteHeld(
    std::function<std::string(const std::vector<v1::GenerateReply>&)> write,
    std::function<void(std::string)> then) {
  const size_t bytes = memory_.bytes();
  const auto memory = std::make_shared<MemoryCharge>(memory_.Split(bytes));
  loop_.Offload(
      [self = shared_from_this(), replies = std::exchange(held_, {}), memory,
       write = std::move(write), then = std::move(then)]() mutable {
        return [self, memory, then, text = write(std::exchange(replies, {}))]() mutable {
          memory->Set(0);
          then(std::move(text));
        };
      },
      {.bytes = bytes});
}

}  // namespace conclave::frontend
