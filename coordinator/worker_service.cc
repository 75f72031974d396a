#include "coordinator/worker_service.h"

#include <algorithm>
#include <optional>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/status.h"
#include "conclave/control/control.grpc.pb.h"
#include "net/bearer.h"
#include "net/rpc/calls.h"

namespace conclave::coordinator {
namespace {

// Heartbeats decide who is dead. Pings only clear away the connections of those that are.
constexpr int kPingIntervalMs = 10000;
constexpr int kShortestPingTimeoutMs = 20000;

// A worker calls as soon as it has connected.
constexpr std::chrono::seconds kTimeToAuthenticate{10};
constexpr std::string_view kJoinPath = "/conclave.control.Control/Join";
constexpr const char* kWrongToken =
    "the cluster token is missing or wrong; set CONCLAVE_CLUSTER_TOKEN or --cluster-token-file to "
    "the coordinator's";

// With mutual TLS, only those who have shown a certificate get as far as a call.
class TokenCheck {
 public:
  explicit TokenCheck(std::string token) : token_(std::move(token)) {}

  net::Verdict operator()(const net::CallHead& call) {
    if (call.path != kJoinPath) return {net::Verdict::Kind::kUnknown};
    if (token_.empty() || net::BearsSecret(call.authorization, token_)) {
      return {net::Verdict::Kind::kTrusted, /*endless=*/true};
    }
    // Strangers must not be able to fill the log.
    if (const auto now = std::chrono::steady_clock::now(); now >= quiet_until_) {
      quiet_until_ = now + std::chrono::seconds(5);
      spdlog::warn("turned away a worker at {}: {}", call.peer, kWrongToken);
    }
    return {net::Verdict::Kind::kRefused};
  }

 private:
  std::string token_;
  std::chrono::steady_clock::time_point quiet_until_;
};

using JoinCall = net::StreamingCall<
    control::WorkerMessage, control::CoordinatorMessage,
    grpc::ServerAsyncReaderWriter<control::CoordinatorMessage, control::WorkerMessage>>;

// It lives for as long as it has a read pending, which is at least until it is closed.
class WorkerStream final : public WorkerLink, public std::enable_shared_from_this<WorkerStream> {
 public:
  WorkerStream(JoinCall::Pointer call, ClusterKeeper& keeper)
      : call_(std::move(call)), keeper_(keeper) {}

  void Send(control::CoordinatorMessage message) override { call_->Send(std::move(message)); }

  void Close(const absl::Status& reason) override {
    closed_ = true;
    call_->Finish(reason);
  }

  void Read() {
    call_->stream.Read(&call_->request, net::Tag([self = shared_from_this()](bool ok) {
      if (self->closed_) return;
      ok ? self->Handle(self->call_->request) : self->Disconnect();
      if (!self->closed_) self->Read();
    }));
  }

 private:
  void Handle(const control::WorkerMessage& message) {
    if (rank_) return keeper_.OnWorkerMessage(*rank_, message);
    if (!message.has_hello()) return Close(FailedPrecondition("a worker must start with a hello"));
    const absl::StatusOr<int> rank = keeper_.OnWorkerJoined(message.hello(), *this);
    if (!rank.ok()) return Close(rank.status());
    rank_ = *rank;
  }

  void Disconnect() {
    rank_ ? keeper_.OnWorkerDisconnected(*rank_) : Close(Cancelled("the worker left"));
  }

  JoinCall::Pointer call_;
  ClusterKeeper& keeper_;
  std::optional<int> rank_;
  bool closed_ = false;
};

class WorkerService final : public net::RpcListener {
 public:
  WorkerService(ClusterKeeper& keeper, net::EventLoop& loop) : keeper_(keeper), server_(loop) {}

  absl::Status Start(CoordinatorOptions& options) {
    const std::chrono::milliseconds ping_timeout(
        std::max(kShortestPingTimeoutMs, 2 * options.deadlines.heartbeat_timeout_ms()));
    server_.builder()
        .RegisterService(&service_)
        .SetMaxReceiveMessageSize(-1)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kPingIntervalMs)
        .AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, static_cast<int>(ping_timeout.count()))
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0)
        .AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
    const net::PortRules rules{
        .judge = TokenCheck(options.control_credentials.token),
        .refusal = absl::UnauthenticatedError(kWrongToken),
        .timeout = std::max(options.front_end.ports.client_timeout,
                            std::chrono::ceil<std::chrono::seconds>(ping_timeout)),
        .stranger_timeout = std::min(options.front_end.ports.client_timeout, kTimeToAuthenticate),
        .open_to_all =
            options.control_credentials.token.empty() && !options.control_credentials.tls};
    RETURN_IF_ERROR(
        server_.StartForWorkers(options.control, options.control_credentials.tls, rules));
    net::ServeCalls<JoinCall>(
        server_,
        [this](JoinCall& call, void* tag) {
          service_.RequestJoin(&call.context, &call.stream, server_.queue(), server_.queue(), tag);
        },
        [this](const JoinCall::Pointer& call) {
          std::make_shared<WorkerStream>(call, keeper_)->Read();
        });
    return absl::OkStatus();
  }

  void Shutdown() override { server_.Shutdown({}); }

 private:
  ClusterKeeper& keeper_;
  control::Control::AsyncService service_;
  net::RpcServer server_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<net::RpcListener>> ListenForWorkers(CoordinatorOptions& options,
                                                                   ClusterKeeper& keeper,
                                                                   net::EventLoop& loop) {
  auto service = std::make_unique<WorkerService>(keeper, loop);
  RETURN_IF_ERROR(service->Start(options));
  return service;
}

}  // namespace conclave::coordinator
