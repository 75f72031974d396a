#include "frontend/rpc/client_services.h"

#include <map>
#include <set>
#include <utility>

#include <google/protobuf/descriptor.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>

#include "base/printable.h"
#include "base/status.h"
#include "conclave/v1/inference.grpc.pb.h"
#include "frontend/requests/choice_memory.h"
#include "frontend/rpc/client_calls.h"
#include "frontend/rpc/vllm_service.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "net/bearer.h"

namespace conclave::frontend {
namespace {

using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using WatchCall = net::StreamingCall<HealthCheckRequest, HealthCheckResponse>;

// No service has a name this long.
constexpr size_t kMaxServiceNameBytes = 256;

constexpr std::string_view kWatchPath = "/grpc.health.v1.Health/Watch";

bool Reflects(std::string_view path) {
  return path == "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo" ||
         path == "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo";
}

bool NeedsNoKey(std::string_view path) {
  return Reflects(path) || path == kWatchPath || path == "/grpc.health.v1.Health/Check" ||
         path == "/vllm.grpc.engine.VllmEngine/HealthCheck";
}

// The services check the key again, so a method is open only if it is also served as Access::kOpen.
net::Verdict Judge(const std::vector<std::string>& keys, const net::CallHead& call) {
  using Kind = net::Verdict::Kind;
  const std::string_view path = call.path;
  const bool reflects = Reflects(path);
  if (net::FindBorneKey(call.authorization, keys)) {
    return {Kind::kTrusted, /*endless=*/reflects, /*takes_thread=*/reflects};
  }
  if (NeedsNoKey(path)) {
    return {.kind = Kind::kOpen, .endless = path == kWatchPath, .takes_thread = reflects};
  }
  const bool ours = path.starts_with("/conclave.v1.Inference/") ||
                    path.starts_with("/vllm.grpc.engine.VllmEngine/");
  return {ours ? Kind::kRefused : Kind::kUnknown};
}

// Counts calls by their method, if it is one of ours. Probes and reflection are left out.
class CallCounter {
 public:
  explicit CallCounter(ResponseMetrics& metrics) : metrics_(metrics) {
    const auto* pool = google::protobuf::DescriptorPool::generated_pool();
    for (const char* name : {v1::Inference::service_full_name(), kVllmServiceName}) {
      const google::protobuf::ServiceDescriptor& service = *pool->FindServiceByName(name);
      for (int index = 0; index < service.method_count(); ++index) {
        paths_.insert(fmt::format("/{}/{}", name, service.method(index)->name()));
      }
      metrics_.ExpectGrpc(fmt::format("/{}/Generate", name));
    }
  }

  // The watcher must not outlive this.
  net::CallWatcher Watch(std::string_view path) const {
    if (NeedsNoKey(path)) return nullptr;
    const auto found = paths_.find(path);
    const std::string_view route = found == paths_.end() ? kNoRoute : *found;
    return [this, route](absl::StatusCode code) { metrics_.OnGrpc(route, code); };
  }

 private:
  ResponseMetrics& metrics_;
  std::set<std::string, std::less<>> paths_;
};

// A handler that gives a unary call its reply.
template <typename Call>
auto Finisher(const std::shared_ptr<Call>& call) {
  return [call](auto reply) { call->Finish(std::move(reply)); };
}

class ClientServices final : public net::RpcListener {
 public:
  ClientServices(const control::EngineSettings& engine, Inference& inference,
                 ResponseMetrics& metrics, net::EventLoop& loop)
      : front_end_(inference),
        counter_(metrics),
        vllm_(VllmService::Create(inference, engine)),
        server_(loop) {}

  absl::Status Start(FrontEndOptions& options) {
    server_.builder()
        .RegisterService(&inference_)
        .RegisterService(&health_)
        .RegisterService(vllm_->service());
    const net::PortRules rules{.judge = std::bind_front(Judge, options.api_keys),
                               .refusal = front_end_.Authorize("").status(),
                               .timeout = options.ports.client_timeout,
                               .stranger_timeout = options.ports.client_timeout,
                               .open_to_all = options.api_keys.empty(),
                               .memory = front_end_.memory(),
                               .watch = std::bind_front(&CallCounter::Watch, &counter_)};
    RETURN_IF_ERROR(server_.StartForClients(options.grpc, options.ports, rules));
    ServeInference();
    ServeHealth();
    vllm_->Serve(calls_);
    return absl::OkStatus();
  }

  bool busy() const override { return calls_.open_generations() > 0 || server_.has_backlog(); }

  // The grace lets open streams deliver the error that ended them.
  void Shutdown() override { server_.Shutdown(std::chrono::milliseconds(500)); }

 private:
  void ServeInference() {
    Serve<net::StreamingCall<v1::GenerateRequest, v1::GenerateReply>>([this](const auto& call) {
      calls_.Generate(call, RequestOf(*call), [call](v1::GenerateReply& reply) {
        const size_t bytes = BytesOf(reply);
        call->Send(std::move(reply), bytes);
        return absl::OkStatus();
      });
    });
    Serve<net::UnaryCall<v1::TokenizeRequest, v1::TokenizeReply>>([this](const auto& call) {
      front_end_.Tokenize(RequestOf(*call), EndOf(*call), Finisher(call));
    });
    Serve<net::UnaryCall<v1::DetokenizeRequest, v1::DetokenizeReply>>([this](const auto& call) {
      front_end_.Detokenize(RequestOf(*call), EndOf(*call), Finisher(call));
    });
    Serve<net::UnaryCall<v1::GetTokenizerInfoRequest, v1::TokenizerInfo>>(
        [this](const auto& call) { call->Finish(front_end_.DescribeTokenizer()); });
    Serve<net::UnaryCall<v1::GetClusterRequest, v1::Cluster>>(
        [this](const auto& call) { call->Finish(front_end_.DescribeCluster()); });
  }

  template <typename Call>
  void Serve(std::function<void(const std::shared_ptr<Call>&)> on_call) {
    calls_.Serve<Call>(inference_, Access::kNeedsKey, std::move(on_call));
  }

  void ServeHealth() {
    calls_.Serve<net::UnaryCall<HealthCheckRequest, HealthCheckResponse>>(
        health_, Access::kOpen, [this](const auto& call) { call->Finish(Check(call->request)); });
    calls_.Serve<WatchCall>(health_, Access::kOpen, [this](const auto& call) {
      // The call may last, and its request may have been large, or compressed.
      HealthCheckRequest kept;
      kept.set_service(call->request.service().substr(0, kMaxServiceNameBytes));
      call->request.Swap(&kept);
      call->request_memory.Set(0);
      call->on_done = [this, call] { watchers_.erase(call); };
      Update(*call, watchers_[call]);
    });
    front_end_.WatchHealth([this] {
      for (auto& [call, last_sent] : watchers_) Update(*call, last_sent);
    });
  }

  HealthCheckResponse StatusOf(const std::string& service) const {
    HealthCheckResponse response;
    if (!service.empty() && service != v1::Inference::service_full_name() &&
        service != kVllmServiceName) {
      response.set_status(HealthCheckResponse::SERVICE_UNKNOWN);
    } else {
      response.set_status(front_end_.Health().ok() ? HealthCheckResponse::SERVING
                                                   : HealthCheckResponse::NOT_SERVING);
    }
    return response;
  }

  absl::StatusOr<HealthCheckResponse> Check(const HealthCheckRequest& request) const {
    HealthCheckResponse response = StatusOf(request.service());
    if (response.status() != HealthCheckResponse::SERVICE_UNKNOWN) return response;
    return NotFound("there is no service {}", Printable(request.service()));
  }

  void Update(WatchCall& call, HealthCheckResponse::ServingStatus& last_sent) const {
    const HealthCheckResponse response = StatusOf(call.request.service());
    if (std::exchange(last_sent, response.status()) != response.status()) call.Send(response);
  }

  Inference& front_end_;
  const CallCounter counter_;
  UnparsedService<v1::Inference> inference_;
  UnparsedService<grpc::health::v1::Health> health_;
  const std::unique_ptr<VllmService> vllm_;
  net::RpcServer server_;
  ClientCalls calls_{front_end_, server_};
  std::map<WatchCall::Pointer, HealthCheckResponse::ServingStatus> watchers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<net::RpcListener>> ListenForClients(
    FrontEndOptions& options, const control::EngineSettings& engine, Inference& inference,
    ResponseMetrics& metrics, net::EventLoop& loop) {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  auto services = std::make_unique<ClientServices>(engine, inference, metrics, loop);
  RETURN_IF_ERROR(services->Start(options));
  return services;
}

}  // namespace conclave::frontend
