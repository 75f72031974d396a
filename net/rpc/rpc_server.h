// A gRPC server behind a Relay, whose asynchronous calls complete on the event loop.
#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <thread>

#include <absl/status/status.h>
#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "net/event_loop.h"
#include "net/listener_options.h"
#include "net/rpc/relay.h"

namespace conclave::net {

// What to do, on the loop, when an operation completes. It learns whether the operation succeeded.
using Completion = std::function<void(bool ok)>;

// The tag to start the operation with. The server frees it once it has run.
inline Completion* Tag(Completion completion) { return new Completion(std::move(completion)); }

inline grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), std::string(status.message())};
}

class RpcServer {
 public:
  explicit RpcServer(EventLoop& loop);
  // The loop must have stopped.
  ~RpcServer();

  // For registering services and setting options, before the start.
  grpc::ServerBuilder& builder() { return builder_; }
  // Both fill in the port if it was 0.
  absl::Status StartForClients(Endpoint& endpoint, const ListenerOptions& options,
                               const PortRules& rules);
  absl::Status StartForWorkers(Endpoint& endpoint, const std::optional<TlsIdentity>& mutual_tls,
                               const PortRules& rules);

  // Whether replies that gRPC has sent are still waiting for a client to take them.
  bool has_backlog() const { return relay_->has_backlog(); }

  EventLoop& loop() { return loop_; }
  grpc::ServerCompletionQueue* queue() { return queue_.get(); }
  // The tag for a write, whose call is cancelled if a client does not take it in time. `completion`
  // must keep the context alive.
  Completion* WriteTag(grpc::ServerContext& context, Completion completion);

  // Refuses new calls, cancels those still open after `grace`, and waits for them to end. That
  // takes a running loop, so call it from another thread.
  void Shutdown(std::chrono::milliseconds grace);

 private:
  struct PendingWrite {
    grpc::ServerContext* context;
    std::chrono::steady_clock::time_point started;
  };

  absl::Status Start(Endpoint& endpoint, Callers callers, TransportFactory transport,
                     const PortRules& rules);
  void AnswerStrays();
  void LimitClients(std::chrono::seconds timeout);
  void CancelWritesOlderThan(std::chrono::seconds timeout);
  void StartPolling();

  EventLoop& loop_;
  grpc::AsyncGenericService strays_;
  grpc::ServerBuilder builder_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::unique_ptr<grpc::Server> server_;
  std::thread poller_;
  std::unique_ptr<Relay> relay_;
  std::list<PendingWrite> pending_writes_;  // the oldest first
};

}  // namespace conclave::net
