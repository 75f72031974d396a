#include "frontend/rpc/vllm_service.h"

#include <chrono>
#include <functional>
#include <map>
#include <string>
#include <utility>

#include "frontend/rpc/vllm_messages.h"
#include "vllm/engine.grpc.pb.h"

namespace conclave::frontend {
namespace {

using GenerateCall = net::StreamingCall<vllm::GenerateRequest, vllm::GenerateResponse>;
using Seconds = std::chrono::duration<double>;

class Engine final : public VllmService {
 public:
  Engine(Inference& inference, const control::EngineSettings& settings)
      : inference_(inference), settings_(settings) {}

  grpc::Service* service() override { return &service_; }

  void Serve(ClientCalls& calls) override {
    calls.Serve<GenerateCall>(service_, Access::kNeedsKey,
                              [this, &calls](const auto& call) { Translate(call, calls); });
    calls.Serve<net::UnaryCall<vllm::AbortRequest, vllm::AbortResponse>>(
        service_, Access::kNeedsKey, [this, &calls](const auto& call) {
          const ClientId client = *calls.ClientOf(*call);
          for (const std::string& name : call->request.request_ids()) Abort({client, name});
          call->Finish(vllm::AbortResponse());
        });
    calls.Serve<net::UnaryCall<vllm::HealthCheckRequest, vllm::HealthCheckResponse>>(
        service_, Access::kOpen, [this](const auto& call) { call->Finish(CheckHealth()); });
    calls.Serve<net::UnaryCall<vllm::GetModelInfoRequest, vllm::GetModelInfoResponse>>(
        service_, Access::kNeedsKey, [this](const auto& call) {
          call->Finish(VllmModelInfo(inference_.DescribeModel(), inference_.DescribeCluster()));
        });
    calls.Serve<net::UnaryCall<vllm::GetServerInfoRequest, vllm::GetServerInfoResponse>>(
        service_, Access::kNeedsKey, [this](const auto& call) { call->Finish(DescribeServer()); });
    calls.Serve<net::UnaryCall<vllm::GetLoadsRequest, vllm::GetLoadsResponse>>(
        service_, Access::kNeedsKey, [this](const auto& call) {
          call->Finish(
              VllmLoads(call->request, inference_.DescribeCluster(), settings_.max_num_seqs()));
        });
  }

 private:
  // A client can abort only its own calls.
  using CallName = std::pair<ClientId, std::string>;  // with the request_id

  struct OpenCall {
    GenerateCall::Pointer call;
    VllmResponder responder;
    RequestId id = 0;
  };

  void Translate(const GenerateCall::Pointer& call, ClientCalls& calls) {
    last_request_at_ = std::chrono::system_clock::now().time_since_epoch();
    // The translation is as large again, and the name is kept.
    Charged<vllm::GenerateRequest> request = RequestOf(*call);
    absl::Status room = request.memory.Take(request.memory.bytes());
    room.Update(call->memory.Take(request.value.request_id().size()));
    if (!room.ok()) return call->Finish(room);
    const bool streams = request.value.stream();
    calls.Make<v1::GenerateRequest>(
        call, std::move(request.memory), std::bind_front(FromVllm, std::move(request.value)),
        [this, call, streams, &calls](Charged<v1::GenerateRequest> translated) {
          Generate(call, std::move(translated), streams, calls);
        });
  }

  void Generate(const GenerateCall::Pointer& call, Charged<v1::GenerateRequest> request,
                bool streams, ClientCalls& calls) {
    const auto send = [call](vllm::GenerateResponse response) { call->Send(std::move(response)); };
    const auto entry = open_.emplace(
        CallName(*calls.ClientOf(*call), request.value.request_id()),
        OpenCall{call, VllmResponder(request.value, streams, send, call->memory.Another())});
    entry->second.id = calls.Generate(
        call, std::move(request),
        [entry](const v1::GenerateReply& reply) { return entry->second.responder.OnReply(reply); },
        [this, entry] { open_.erase(entry); });
  }

  void Abort(const CallName& name) {
    // That would be every call that has no name.
    if (name.second.empty()) return;
    const auto [first, end] = open_.equal_range(name);
    for (auto entry = first; entry != end; ++entry) {
      inference_.Cancel(entry->second.id);
      entry->second.responder.OnAborted();
      entry->second.call->Finish(absl::OkStatus());
    }
  }

  vllm::HealthCheckResponse CheckHealth() const {
    const absl::Status health = inference_.Health();
    vllm::HealthCheckResponse response;
    response.set_healthy(health.ok());
    response.set_message(std::string(Message(health)));
    return response;
  }

  vllm::GetServerInfoResponse DescribeServer() const {
    const vllm::SchedulerLoad load =
        VllmLoad(inference_.DescribeCluster(), settings_.max_num_seqs());
    vllm::GetServerInfoResponse info;
    info.set_active_requests(load.num_total_reqs());
    info.set_last_receive_timestamp(last_request_at_.count());
    info.set_uptime_seconds(Seconds(std::chrono::steady_clock::now() - started_at_).count());
    info.set_server_type("vllm-grpc");
    info.set_data_parallel_size(1);
    info.set_block_size(settings_.block_size());
    info.set_max_num_seqs(load.max_running_requests());
    info.set_constrained_decoding_start("first_token");
    return info;
  }

  Inference& inference_;
  const control::EngineSettings& settings_;
  UnparsedService<vllm::VllmEngine> service_;
  std::multimap<CallName, OpenCall> open_;
  const std::chrono::steady_clock::time_point started_at_ = std::chrono::steady_clock::now();
  Seconds last_request_at_{};
};

}  // namespace

std::unique_ptr<VllmService> VllmService::Create(Inference& inference,
                                                 const control::EngineSettings& engine) {
  return std::make_unique<Engine>(inference, engine);
}

}  // namespace conclave::frontend
