// What the services for clients do alike: the API key, and tying a generation to its call.
#pragma once

#include <functional>
#include <memory>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "coordinator/client_limits.h"
#include "coordinator/inference.h"
#include "coordinator/rpc/calls.h"

namespace conclave {

enum class Access { kOpen, kNeedsKey };

// The member of a generated AsyncService that asks for a call, such as RequestGenerate.
template <typename Service, typename Request, typename Writer>
using RequestMethod = void (Service::*)(grpc::ServerContext*, Request*, Writer*,
                                        grpc::CompletionQueue*, grpc::ServerCompletionQueue*,
                                        void*);

class ClientCalls {
 public:
  ClientCalls(Inference& inference, RpcServer& server) : inference_(inference), server_(server) {}

  // Hands each admitted call of a method to `on_call`, as a shared pointer to a UnaryCall or a
  // StreamingCall. The server must have started.
  template <typename Base, typename Request, typename Reply>
  void Serve(auto& service,
             RequestMethod<Base, Request, grpc::ServerAsyncResponseWriter<Reply>> method,
             Access access, auto on_call) {
    ServeAs<UnaryCall<Request, Reply>>(service, method, access, on_call);
  }
  template <typename Base, typename Request, typename Reply>
  void Serve(auto& service, RequestMethod<Base, Request, grpc::ServerAsyncWriter<Reply>> method,
             Access access, auto on_call) {
    ServeAs<StreamingCall<Request, Reply>>(service, method, access, on_call);
  }

  // It is OK for an admitted call of a method that needs the key.
  absl::StatusOr<ClientId> ClientOf(const auto& call) const {
    return inference_.Authorize(Metadata(call.context, "authorization"));
  }

  // Runs a request for as long as its call is open and its client keeps up. `send` passes one reply
  // on to the call. This sets the call's on_done, which ends by calling `on_done`.
  template <typename Call>
  RequestId Generate(const std::shared_ptr<Call>& call, v1::GenerateRequest request,
                     std::function<void(v1::GenerateReply)> send,
                     std::function<void()> on_done = nullptr) {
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
  template <typename Call>
  struct Running {
    std::shared_ptr<Call> call;
    std::function<void(v1::GenerateReply)> send;
    RequestId id = 0;
    BacklogWatch backlog;
  };

  template <typename Call>
  void ServeAs(auto& service, auto method, Access access, auto on_call) {
    ServeCalls<Call>(
        server_,
        [&service, method, queue = server_.queue()](Call& call, void* tag) {
          (service.*method)(&call.context, &call.request, &call.stream, queue, queue, tag);
        },
        [this, access, on_call](const std::shared_ptr<Call>& call) {
          const absl::Status refusal =
              access == Access::kOpen ? absl::OkStatus() : ClientOf(*call).status();
          refusal.ok() ? on_call(call) : call->Finish(refusal);
        });
  }

  template <typename Call>
  void Deliver(Running<Call>& running, absl::StatusOr<v1::GenerateReply> reply) {
    Call& call = *running.call;
    if (!reply.ok()) return call.Finish(reply.status());
    if (running.backlog.FellBehind(call.queued_bytes())) {
      call.DropQueued();
      call.Finish(ResourceExhausted("the client left over {} of replies unread",
                                    PrintableBytes(kMaxUnreadBytes)));
      return inference_.Cancel(running.id);
    }
    const bool last = reply->has_total_usage();
    running.send(*std::move(reply));
    if (last) call.Finish(absl::OkStatus());
  }

  Inference& inference_;
  RpcServer& server_;
  int open_generations_ = 0;
};

}  // namespace conclave
