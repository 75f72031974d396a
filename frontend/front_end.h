// A request's way from either API to a rank and back, without the sockets.
#pragma once

#include <functional>
#include <optional>
#include <stop_token>
#include <string>
#include <string_view>

#include <absl/container/flat_hash_map.h>

#include "frontend/api/cluster.h"
#include "frontend/api/inference.h"
#include "frontend/api/options.h"
#include "frontend/metrics/activity_log.h"
#include "frontend/metrics/request_metrics.h"
#include "frontend/metrics/response_metrics.h"
#include "frontend/requests/call_table.h"
#include "frontend/requests/request_table.h"
#include "frontend/requests/served_model.h"
#include "net/event_loop.h"

namespace conclave::frontend {

// Used on the event loop only.
class FrontEnd final : public Inference {
 public:
  // All arguments must outlive the front end.
  FrontEnd(const FrontEndOptions& options, const control::EngineSettings& engine,
           const ServedModel& model, const Ranks& ranks, ClusterStatus& cluster,
           net::EventLoop& loop);

  const MemoryBudget& memory() const override { return memory_; }
  RequestId Generate(ClientId client, Charged<v1::GenerateRequest> request, ReplyHandler on_reply,
                     std::function<void()> on_accepted) override;
  void Cancel(RequestId id) override;
  void Tokenize(Charged<v1::TokenizeRequest> request, std::stop_token abandoned,
                AnswerHandler<v1::TokenizeReply> on_reply) override;
  void Detokenize(Charged<v1::DetokenizeRequest> request, std::stop_token abandoned,
                  AnswerHandler<v1::DetokenizeReply> on_reply) override;
  void Render(Charged<v1::GenerateRequest> request, std::stop_token abandoned,
              AnswerHandler<RenderedCall> on_reply) override;
  v1::TokenizerInfo DescribeTokenizer() const override;
  ModelFacts DescribeModel() const override;
  absl::StatusOr<ClientId> Authorize(std::string_view authorization) const override;
  absl::Status Health() const override { return cluster_.Health(); }
  void WatchHealth(std::function<void()> listener) override {
    cluster_.WatchHealth(std::move(listener));
  }
  const std::vector<std::string>& model_names() const override { return options_.model_names; }
  int open_calls() const override { return calls_.size(); }
  v1::Cluster DescribeCluster() const override;
  std::string ScrapeMetrics() override;
  std::string ScrapeExpertMetrics() override { return cluster_.ScrapeExpertMetrics(); }

  RequestTable& requests() { return requests_; }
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
  // Empty without prefix caching. Any thread may ask.
  std::optional<BlockShape> CachedBlocks() const;
  void StartPreparing(RequestId id, ClientId client, Charged<v1::GenerateRequest> request,
                      std::function<void()> on_accepted);
  // For what needs only the tokenizer.
  template <typename Request, typename Reply>
  void AnswerOffLoop(Charged<Request> request, std::stop_token abandoned,
                     AnswerHandler<Reply> on_reply,
                     net::EventLoop::Lane lane = net::EventLoop::Lane::kUsual);

  const FrontEndOptions& options_;
  const control::EngineSettings& engine_;
  const ServedModel& model_;
  const Ranks& ranks_;
  ClusterStatus& cluster_;
  net::EventLoop& loop_;
  const MemoryBudget memory_{options_.request_memory_bytes};
  absl::flat_hash_map<RequestId, Preparing> preparing_;
  RequestMetrics request_metrics_;
  ResponseMetrics response_metrics_{options_.model_names.front()};
  ActivityLog activity_log_{Clock::now()};
  RequestTable requests_;
  CallTable calls_{requests_};
};

}  // namespace conclave::frontend
