#include "net/rpc/rpc_server.h"

#include <algorithm>
#include <cstdint>
#include <limits>
#include <utility>

#include <grpcpp/resource_quota.h>
#include <grpcpp/server_posix.h>

#include "base/status.h"
#include "net/client_limits.h"
#include "net/rpc/calls.h"

namespace conclave::net {
namespace {

using std::chrono::steady_clock;

// Reflection is the one service that takes a thread for each open call.
constexpr int kMaxThreads = 64;
// What gRPC may hold for a control port that anyone can call.
constexpr size_t kMaxOpenControlBytes = 1 << 30;
// Gateways ping their idle connections, which by default gRPC would close for it.
constexpr int kShortestPingIntervalMs = 5000;

// A call that no service takes. It is answered without a look at its message.
struct StrayCall {
  explicit StrayCall(RpcServer& /*server*/) {}
  bool over() const { return done; }
  void OnDone() { done = true; }

  bool done = false;
  grpc::GenericServerContext context;
  grpc::GenericServerAsyncReaderWriter stream{&context};
};

}  // namespace

RpcServer::RpcServer(EventLoop& loop) : loop_(loop), queue_(builder_.AddCompletionQueue()) {}

RpcServer::~RpcServer() {
  if (server_) Shutdown({});
  queue_->Shutdown();
  if (poller_.joinable()) poller_.join();
}

absl::Status RpcServer::StartForClients(Endpoint& endpoint, const ListenerOptions& options,
                                        const PortRules& rules) {
  ASSIGN_OR_RETURN(TransportFactory transport, MakeTransportFactory(options.tls, PortKind::kGrpc));
  LimitClients(options.client_timeout);
  return Start(endpoint, Callers::kClients, std::move(transport), rules);
}

absl::Status RpcServer::StartForWorkers(Endpoint& endpoint,
                                        const std::optional<TlsIdentity>& mutual_tls,
                                        const PortRules& rules) {
  std::optional<ListenerTls> tls;
  if (mutual_tls) tls = {*mutual_tls, ListenerTls::ClientCertificate::kRequired};
  ASSIGN_OR_RETURN(TransportFactory transport, MakeTransportFactory(tls, PortKind::kControl));
  if (rules.open_to_all) {
    builder_.SetResourceQuota(grpc::ResourceQuota().Resize(kMaxOpenControlBytes));
  }
  return Start(endpoint, Callers::kWorkers, std::move(transport), rules);
}

// gRPC's own listener knows no limit, and stops for good once the process is out of descriptors.
absl::Status RpcServer::Start(Endpoint& endpoint, Callers callers, TransportFactory transport,
                              const PortRules& rules) {
  builder_.RegisterAsyncGenericService(&strays_).AddChannelArgument(GRPC_ARG_MAX_METADATA_SIZE,
                                                                    kMaxHeaderBytes);
  server_ = builder_.BuildAndStart();
  CONCLAVE_CHECK(server_ != nullptr);
  StartPolling();
  AnswerStrays();
  const auto enter = [this](int socket) { grpc::AddInsecureChannelFromFd(server_.get(), socket); };
  ASSIGN_OR_RETURN(relay_, Relay::Listen(endpoint, callers, std::move(transport), rules, enter));
  return absl::OkStatus();
}

void RpcServer::AnswerStrays() {
  ServeCalls<StrayCall>(
      *this,
      [this](StrayCall& call, void* tag) {
        strays_.RequestCall(&call.context, &call.stream, queue(), queue(), tag);
      },
      [](const std::shared_ptr<StrayCall>& call) {
        call->stream.Finish({grpc::StatusCode::UNIMPLEMENTED, kNoSuchMethod},
                            Tag([call](bool /*ok*/) {}));
      });
}

Completion* RpcServer::WriteTag(grpc::ServerContext& context, Completion completion) {
  const auto write = pending_writes_.insert(pending_writes_.end(), {&context, steady_clock::now()});
  return Tag([this, write, completion = std::move(completion)](bool ok) {
    pending_writes_.erase(write);
    completion(ok);
  });
}

void RpcServer::LimitClients(std::chrono::seconds timeout) {
  const int timeout_ms = static_cast<int>(std::min<int64_t>(
      std::chrono::milliseconds(timeout).count(), std::numeric_limits<int>::max()));
  // The relay limits memory. Past a quota of its own, gRPC would end any call, even a running one.
  builder_.SetMaxReceiveMessageSize(kMaxRequestBytes)
      .SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(kMaxThreads))
      .AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, timeout_ms)
      .AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1)
      .AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                          kShortestPingIntervalMs);
  loop_.Every(std::chrono::seconds(1), [this, timeout] { CancelWritesOlderThan(timeout); });
}

void RpcServer::CancelWritesOlderThan(std::chrono::seconds timeout) {
  const steady_clock::time_point cutoff = steady_clock::now() - timeout;
  for (const PendingWrite& write : pending_writes_) {
    if (write.started > cutoff) return;
    write.context->TryCancel();
  }
}

void RpcServer::StartPolling() {
  poller_ = std::thread([this] {
    void* tag = nullptr;
    bool ok = false;
    while (queue_->Next(&tag, &ok)) {
      std::shared_ptr<Completion> completion(static_cast<Completion*>(tag));
      loop_.Post([completion = std::move(completion), ok] { (*completion)(ok); });
    }
  });
}

void RpcServer::Shutdown(std::chrono::milliseconds grace) {
  if (relay_) relay_->StopAdmitting();
  server_->Shutdown(std::chrono::system_clock::now() + grace);
  if (relay_) relay_->Flush();
}

}  // namespace conclave::net
