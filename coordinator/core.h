// The coordinator without its sockets.
#pragma once

#include <functional>
#include <stop_token>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>

#include "coordinator/cluster/keeper.h"
#include "coordinator/cluster/membership.h"
#include "coordinator/event_loop.h"
#include "coordinator/inference.h"
#include "coordinator/metrics/activity_log.h"
#include "coordinator/metrics/cluster_metrics.h"
#include "coordinator/metrics/request_metrics.h"
#include "coordinator/metrics/response_metrics.h"
#include "coordinator/options.h"
#include "coordinator/requests/call_table.h"
#include "coordinator/requests/request_table.h"
#include "coordinator/served_model.h"

namespace conclave {

// Clients talk to the core, and workers to its keeper. Used on the event loop only.
class Core final : public Inference {
 public:
  // All arguments must outlive the core.
  Core(const CoordinatorOptions& options, const ServedModel& model, EventLoop& loop);

  const MemoryBudget& memory() const override { return memory_; }
  RequestId Generate(ClientId client, Charged<v1::GenerateRequest> request, ReplyHandler on_reply,
                     std::function<void()> on_accepted) override;
  void Cancel(RequestId id) override;
  void Tokenize(Charged<v1::TokenizeRequest> request, std::stop_token abandoned,
                AnswerHandler<v1::TokenizeReply> on_reply) override;
  void Detokenize(Charged<v1::DetokenizeRequest> request, std::stop_token abandoned,
                  AnswerHandler<v1::DetokenizeReply> on_reply) override;
  v1::TokenizerInfo DescribeTokenizer() const override;
  ModelFacts DescribeModel() const override;
  absl::StatusOr<ClientId> Authorize(std::string_view authorization) const override;
  absl::Status Health() const override { return keeper_.Health(); }
  const std::vector<std::string>& model_names() const override { return options_.model_names; }
  int open_calls() const override { return calls_.size(); }
  v1::Cluster DescribeCluster() const override;
  std::string ScrapeMetrics() override;
  std::string ScrapeExpertMetrics() override { return cluster_metrics_.ScrapeExperts(); }

  ClusterKeeper& keeper() { return keeper_; }
  ResponseMetrics& response_metrics() { return response_metrics_; }
  // To be called every ActivityLog::kPeriod.
  void LogActivity();

 private:
  struct Preparing {
    std::stop_source caller;
    std::function<void()> on_accepted;
  };

  absl::Status CheckModelName(const std::string& name) const;
  absl::Status CheckQueue(const CallShape& shape) const;
  absl::StatusOr<CallShape> Admit(const v1::GenerateRequest& request) const;
  std::string CacheScope(ClientId client, std::string_view salt) const;
  void StartPreparing(RequestId id, ClientId client, Charged<v1::GenerateRequest> request,
                      std::function<void()> on_accepted);
  // For what needs only the tokenizer.
  template <typename Request, typename Reply>
  void AnswerOffLoop(Charged<Request> request, std::stop_token abandoned,
                     AnswerHandler<Reply> on_reply);

  const CoordinatorOptions& options_;
  const ServedModel& model_;
  EventLoop& loop_;
  const MemoryBudget memory_{options_.request_memory_bytes};
  absl::flat_hash_map<RequestId, Preparing> preparing_;
  Membership membership_;
  RequestMetrics request_metrics_;
  ClusterMetrics cluster_metrics_;
  ResponseMetrics response_metrics_{options_.model_names.front()};
  ActivityLog activity_log_{Clock::now()};
  RequestTable requests_;
  CallTable calls_{requests_};
  ClusterKeeper keeper_;
};

}  // namespace conclave
