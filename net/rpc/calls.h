// The life cycle of asynchronous gRPC calls. All of it runs on the event loop, and a call lives for
// as long as one of its operations is pending or someone holds it.
#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>

#include <absl/status/statusor.h>
#include <grpcpp/impl/codegen/proto_utils.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/async_stream.h>
#include <grpcpp/support/async_unary_call.h>
#include <grpcpp/support/byte_buffer.h>

#include "base/memory_budget.h"
#include "base/status.h"
#include "net/client_limits.h"
#include "net/rpc/rpc_server.h"

namespace conclave::net {

// The value of a metadata key, or empty.
inline std::string_view Metadata(const grpc::ServerContext& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return {};
  return {found->second.data(), found->second.size()};
}

template <typename Message>
grpc::ByteBuffer Serialized(const Message& message) {
  grpc::ByteBuffer bytes;
  bool owned = false;
  // It fails past 2 GiB, and gRPC itself would abort then.
  CONCLAVE_CHECK(grpc::SerializationTraits<Message>::Serialize(message, &bytes, &owned).ok());
  return bytes;
}

// Hands every call of a method to `on_call`. `request_call(call, tag)` asks the service for one.
template <typename Call>
void ServeCalls(RpcServer& server, std::function<void(Call&, void* tag)> request_call,
                std::function<void(const std::shared_ptr<Call>&)> on_call) {
  const auto call = std::make_shared<Call>(server);
  Completion* const done = Tag([call](bool /*ok*/) { call->OnDone(); });
  call->context.AsyncNotifyWhenDone(done);
  request_call(*call, Tag([=, &server](bool ok) {
    if (!ok) {
      delete done;  // gRPC never returns it for a call that did not start
      return;
    }
    ServeCalls<Call>(server, request_call, on_call);
    if (!call->over()) on_call(call);
  }));
}

class CallBase : public std::enable_shared_from_this<CallBase> {
 public:
  explicit CallBase(RpcServer& server) : server_(server) {}

  bool over() const { return over_; }
  void OnDone() {
    over_ = true;
    if (const auto notify = std::exchange(on_done, nullptr)) notify();
  }

  grpc::ServerContext context;
  // Called once, when the call is over for any reason: finished, cancelled or past its deadline.
  std::function<void()> on_done;

  // The rest is for the calls of clients. See ClientCalls.
  grpc::ByteBuffer unparsed;
  MemoryCharge memory;  // of the call itself
  MemoryCharge request_memory;
  MemoryCharge reply_memory;  // of what the client has yet to take

 protected:
  // `then` is called if the write succeeds. Otherwise OnDone follows.
  Completion* WriteTag(std::function<void()> then = nullptr) {
    return server_.WriteTag(context, [self = shared_from_this(), then = std::move(then)](bool ok) {
      if (ok && then) then();
    });
  }

  // Frees the reply too. `write` is not called if the call is over by then.
  template <typename Reply>
  void SerializeOffLoop(Reply reply, size_t bytes,
                        std::function<void(const grpc::ByteBuffer&)> write) {
    server_.loop().Offload(
        [self = shared_from_this(), reply = std::move(reply), write = std::move(write)]() mutable {
          return [self, write, serialized = Serialized(Reply(std::move(reply)))] {
            if (!self->over()) write(serialized);
          };
        },
        {.bytes = bytes});
  }

 private:
  RpcServer& server_;
  bool over_ = false;
};

template <typename Request, typename Reply>
class UnaryCall : public CallBase {
 public:
  using CallBase::CallBase;

  // Does nothing once the call is over.
  void Finish(const absl::Status& error) {
    if (!over()) stream.FinishWithError(ToGrpc(error), WriteTag());
  }
  void Finish(const Reply& reply) {
    if (!over()) Write(Serialized(reply));
  }
  void Finish(const absl::StatusOr<Reply>& reply) {
    reply.ok() ? Finish(*reply) : Finish(reply.status());
  }
  void Finish(absl::StatusOr<Charged<Reply>> reply) {
    if (!reply.ok()) return Finish(reply.status());
    if (reply->memory.bytes() <= kMostBytesOnTheLoop) return Finish(reply->value);
    reply_memory = std::move(reply->memory);
    SerializeOffLoop(std::move(reply->value), reply_memory.bytes(),
                     std::bind_front(&UnaryCall::Write, this));
  }

  Request request;
  grpc::ServerAsyncResponseWriter<grpc::ByteBuffer> stream{&context};

 private:
  void Write(const grpc::ByteBuffer& reply) {
    reply_memory.Set(reply.Length());
    stream.Finish(reply, grpc::Status::OK, WriteTag());
  }
};

using ByteWriter = grpc::ServerAsyncWriter<grpc::ByteBuffer>;

// A call with a stream of replies. gRPC allows one write at a time, so the others queue here.
template <typename Request, typename Reply, typename Stream = ByteWriter>
class StreamingCall : public CallBase {
 public:
  using Pointer = std::shared_ptr<StreamingCall>;
  using CallBase::CallBase;

  // Both do nothing once the call is finished or over. Measuring a large reply is slow, so whoever
  // knows its size should give `known_bytes`.
  void Send(Reply reply, size_t known_bytes = 0) {
    if (over() || status_) return;
    if (!writing_) return Write(std::move(reply), known_bytes);
    const size_t bytes = known_bytes > kMostBytesOnTheLoop ? known_bytes : reply.SpaceUsedLong();
    queued_bytes_ += bytes;
    queued_.push_back({std::move(reply), bytes});
    Recount();
  }
  void Finish(const absl::Status& status) {
    if (over() || status_) return;
    status_ = ToGrpc(status);
    if (!writing_) WriteNext();
  }

  // The memory that the waiting replies take.
  size_t queued_bytes() const { return queued_bytes_; }
  void DropQueued() {
    queued_.clear();
    queued_bytes_ = 0;
    Recount();
  }

  Request request;
  Stream stream{&context};

 private:
  struct Queued {
    Reply reply;
    size_t bytes;
  };

  void Write(Reply reply, size_t bytes) {
    writing_ = true;
    if constexpr (!std::is_same_v<Stream, ByteWriter>) {
      stream.Write(reply, WriteTag([this] { WriteNext(); }));
    } else if (bytes <= kMostBytesOnTheLoop) {
      WriteBytes(Serialized(reply));
    } else {
      writing_bytes_ = bytes;
      Recount();
      SerializeOffLoop(std::move(reply), bytes, std::bind_front(&StreamingCall::WriteBytes, this));
    }
  }

  void WriteBytes(const grpc::ByteBuffer& reply) {
    writing_bytes_ = reply.Length();
    Recount();
    stream.Write(reply, WriteTag([this] { WriteNext(); }));
  }

  void Recount() { reply_memory.Set(queued_bytes_ + writing_bytes_); }

  void WriteNext() {
    writing_ = false;
    writing_bytes_ = 0;
    if (over()) return;
    if (!queued_.empty()) {
      queued_bytes_ -= queued_.front().bytes;
      Write(std::move(queued_.front().reply), queued_.front().bytes);
      queued_.pop_front();
    } else if (status_) {
      stream.Finish(*status_, WriteTag());
    }
    Recount();
  }

  std::list<Queued> queued_;
  size_t queued_bytes_ = 0;
  size_t writing_bytes_ = 0;
  std::optional<grpc::Status> status_;
  bool writing_ = false;
};

}  // namespace conclave::net
