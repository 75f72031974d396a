// What the services for clients do alike: the API key, reading a message within the memory budget,
// and tying a generation to its call.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <stop_token>
#include <utility>

#include <google/protobuf/descriptor.h>

#include "base/status.h"
#include "frontend/api/inference.h"
#include "frontend/api/request_work.h"
#include "frontend/requests/choice_memory.h"
#include "frontend/rpc/message_reading.h"
#include "net/client_limits.h"
#include "net/rpc/call_limits.h"
#include "net/rpc/calls.h"

namespace conclave::frontend {

enum class Access { kOpen, kNeedsKey };

// A generated service whose messages come unparsed. gRPC would parse them on the one thread that
// all calls wait for, whatever memory that took.
template <typename Generated>
class UnparsedService : public Generated::AsyncService {
 public:
  template <typename Request, typename Reply>
  void Expect(net::UnaryCall<Request, Reply>& call, grpc::ServerCompletionQueue* queue, void* tag) {
    this->RequestAsyncUnary(IndexOf<Request>(/*streams=*/false), &call.context, &call.unparsed,
                            &call.stream, queue, queue, tag);
  }
  template <typename Request, typename Reply>
  void Expect(net::StreamingCall<Request, Reply>& call, grpc::ServerCompletionQueue* queue,
              void* tag) {
    this->RequestAsyncServerStreaming(IndexOf<Request>(/*streams=*/true), &call.context,
                                      &call.unparsed, &call.stream, queue, queue, tag);
  }

 private:
  // No two methods of a service are alike in both.
  template <typename Request>
  static int IndexOf(bool streams) {
    const google::protobuf::ServiceDescriptor& service = *Request::descriptor()->file()->service(0);
    for (int index = 0;; ++index) {
      CONCLAVE_CHECK(index < service.method_count());
      const google::protobuf::MethodDescriptor& method = *service.method(index);
      if (method.input_type() == Request::descriptor() && method.server_streaming() == streams) {
        return index;
      }
    }
  }
};

// Is set when the call is over. This takes the call's on_done.
inline std::stop_token EndOf(net::CallBase& call) {
  const std::stop_source over;
  call.on_done = [source = over]() mutable { source.request_stop(); };
  return over.get_token();
}

// Moves the request out of a call.
template <typename Call>
auto RequestOf(Call& call) {
  return Charged<decltype(call.request)>{std::move(call.request), std::move(call.request_memory)};
}

class ClientCalls {
 public:
  ClientCalls(Inference& inference, net::RpcServer& server)
      : inference_(inference), server_(server) {}

  // Hands each admitted call of a method to `on_call`, as a shared pointer to a `Call`, which is a
  // UnaryCall or a StreamingCall. The server must have started.
  template <typename Call, typename Generated>
  void Serve(UnparsedService<Generated>& service, Access access,
             std::function<void(const std::shared_ptr<Call>&)> on_call) {
    net::ServeCalls<Call>(
        server_,
        [&service, queue = server_.queue()](Call& call, void* tag) {
          service.Expect(call, queue, tag);
        },
        [this, access, on_call](const std::shared_ptr<Call>& call) {
          const absl::Status refusal = Admit(*call, access);
          refusal.ok() ? Read(call, on_call) : call->Finish(refusal);
        });
  }

  // It is OK for an admitted call of a method that needs the key.
  absl::StatusOr<ClientId> ClientOf(const net::CallBase& call) const {
    return inference_.Authorize(net::Metadata(call.context, "authorization"));
  }

  // Makes a message of something that the call holds and `input` counts, and hands it to `then`
  // unless that fails. A small one is made at once, which keeps small calls in their order.
  template <typename Message, typename Call>
  void Make(const std::shared_ptr<Call>& call, MemoryCharge input,
            std::function<absl::StatusOr<Message>()> make,
            std::function<void(Charged<Message>)> then) {
    auto work = [call, make = std::move(make)]() -> absl::StatusOr<Charged<Message>> {
      ASSIGN_OR_RETURN(Message message, make());
      MemoryCharge memory = call->memory.Another();
      memory.Set(BytesOfMessage(message));
      return Charged<Message>{std::move(message), std::move(memory)};
    };
    auto done = [call, then = std::move(then)](absl::StatusOr<Charged<Message>> made) {
      made.ok() ? then(*std::move(made)) : call->Finish(made.status());
    };
    if (input.bytes() <= kSmallMessageBytes) return done(work());
    const net::EventLoop::Terms terms{.bytes = input.bytes(), .abandoned = EndOf(*call)};
    WorkOffLoop<Charged<Message>>(server_.loop(), std::move(input), terms, std::move(work),
                                  std::move(done));
  }

  // Runs a request for as long as its call is open and its client keeps up. `send` passes one reply
  // on to the call, and may move from it. Its error ends the call. This sets the call's on_done,
  // which ends by calling `on_done`.
  template <typename Call>
  RequestId Generate(const std::shared_ptr<Call>& call, Charged<v1::GenerateRequest> request,
                     std::function<absl::Status(v1::GenerateReply&)> send,
                     std::function<void()> on_done = nullptr) {
    if (request.value.traceparent().empty()) {
      request.value.set_traceparent(std::string(net::Metadata(call->context, "traceparent")));
    }
    const auto running = std::make_shared<Running<Call>>(Running<Call>{call, std::move(send)});
    const auto deliver = [this, running](absl::StatusOr<v1::GenerateReply> reply) {
      Deliver(*running, std::move(reply));
    };
    running->id = inference_.Generate(*ClientOf(*call), std::move(request), deliver,
                                      /*on_accepted=*/nullptr);
    ++open_generations_;
    call->on_done = [this, id = running->id, on_done = std::move(on_done)] {
      --open_generations_;
      inference_.Cancel(id);
      if (on_done) on_done();
    };
    return running->id;
  }

  // A call is open until its last reply has been sent.
  int open_generations() const { return open_generations_; }

 private:
  static constexpr size_t kSmallMessageBytes = 8 << 10;

  template <typename Call>
  struct Running {
    std::shared_ptr<Call> call;
    std::function<absl::Status(v1::GenerateReply&)> send;
    RequestId id = 0;
    net::BacklogWatch backlog;
  };

  // The relay limits the calls that need no key, and they must not use up what clients need.
  absl::Status Admit(net::CallBase& call, Access access) const {
    call.memory = MemoryCharge(inference_.memory());
    call.reply_memory = call.memory.Another();
    if (access == Access::kOpen) return absl::OkStatus();
    RETURN_IF_ERROR(ClientOf(call).status());
    size_t bytes = net::CallLoad::kBytesOfACall;
    for (const auto& [key, value] : call.context.client_metadata()) {
      bytes += 2 * (key.size() + value.size());
    }
    return call.memory.Take(bytes);
  }

  template <typename Call>
  void Read(const std::shared_ptr<Call>& call,
            std::function<void(const std::shared_ptr<Call>&)> on_call) {
    using Request = decltype(call->request);
    const auto bytes = std::make_shared<grpc::ByteBuffer>();
    bytes->Swap(&call->unparsed);
    MemoryCharge input = call->memory.Another();
    if (bytes->Length() > kSmallMessageBytes) {
      if (const absl::Status refusal = input.Take(bytes->Length()); !refusal.ok()) {
        return call->Finish(refusal);
      }
    }
    Make<Request>(
        call, std::move(input),
        [bytes]() -> absl::StatusOr<Request> {
          Request request;
          RETURN_IF_ERROR(ReadMessage(*bytes, request));
          return request;
        },
        [call, on_call = std::move(on_call)](Charged<Request> request) {
          call->request = std::move(request.value);
          call->request_memory = std::move(request.memory);
          on_call(call);
        });
  }

  void FreeOffLoop(v1::GenerateReply reply) {
    server_.loop().Offload([reply = std::move(reply)]() mutable {
      reply = v1::GenerateReply();
      return [] {};
    });
  }

  template <typename Call>
  void Deliver(Running<Call>& running, absl::StatusOr<v1::GenerateReply> reply) {
    Call& call = *running.call;
    if (!reply.ok()) return call.Finish(reply.status());
    const bool last = reply->has_total_usage();
    const absl::Status error = running.backlog.FellBehind(call.queued_bytes(), call.reply_memory)
                                   ? ResourceExhausted("the client left too many replies unread")
                                   : running.send(*reply);
    if (BytesOf(*reply) > net::kMostBytesOnTheLoop) FreeOffLoop(*std::move(reply));
    if (error.ok() && !last) return;
    if (!error.ok()) call.DropQueued();
    call.Finish(error);
    inference_.Cancel(running.id);
  }

  Inference& inference_;
  net::RpcServer& server_;
  int open_generations_ = 0;
};

}  // namespace conclave::frontend
