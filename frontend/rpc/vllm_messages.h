// Translates between vLLM's gRPC messages and ours.
#pragma once

#include <functional>
#include <vector>

#include <absl/status/statusor.h>

#include "frontend/api/inference.h"
#include "vllm/engine.pb.h"

namespace conclave::frontend {

namespace vllm = ::vllm::grpc::engine;

// Refuses only what has no translation. The request path checks the values.
absl::StatusOr<v1::GenerateRequest> FromVllm(const vllm::GenerateRequest& request);

// Turns the replies to one request into its responses.
class VllmResponder {
 public:
  using Send = std::function<void(vllm::GenerateResponse)>;

  VllmResponder(const v1::GenerateRequest& request, bool stream, Send send,
                const MemoryCharge& memory);

  // Fails if there is no room to gather the reply.
  absl::Status OnReply(const v1::GenerateReply& reply);
  // Completes the choices that have not finished.
  void OnAborted();

 private:
  absl::Status MakeRoomFor(const v1::GenerateReply& reply);
  void Complete(int index, const char* finish_reason);

  bool stream_;
  bool wants_top_of_output_;
  bool wants_top_of_prompt_;
  Send send_;
  // What each choice has so far. Of one that is complete, only the finish reason stays.
  std::vector<vllm::GenerateComplete> choices_;
  std::vector<MemoryCharge> memory_;  // for each choice
};

vllm::GetModelInfoResponse VllmModelInfo(const ModelFacts& model, const v1::Cluster& cluster);

// The coordinator routes for itself, so a gateway sees the whole cluster as rank 0 of 1.
// `max_num_seqs` is that of each real rank.
vllm::SchedulerLoad VllmLoad(const v1::Cluster& cluster, int max_num_seqs);
absl::StatusOr<vllm::GetLoadsResponse> VllmLoads(const vllm::GetLoadsRequest& request,
                                                 const v1::Cluster& cluster, int max_num_seqs);

}  // namespace conclave::frontend
