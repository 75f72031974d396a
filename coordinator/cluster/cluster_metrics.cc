#include "coordinator/cluster/cluster_metrics.h"

#include <array>
#include <cmath>
#include <map>
#include <utility>
#include <vector>

#include "frontend/metrics/series_factory.h"

namespace conclave::coordinator {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;
using prometheus::Labels;

constexpr std::array kLossNames = {"disconnected", "silent", "failed", "unreachable", "drained"};

Labels With(Labels labels, const char* name, std::string value) {
  labels[name] = std::move(value);
  return labels;
}

// A sum in which what was added ten seconds ago counts for 1/e.
class RecentSum {
 public:
  double At(ClusterMetrics::TimePoint now) const {
    return sum_ * std::exp(-frontend::Seconds(now - updated_) / 10);
  }
  void Add(double amount, ClusterMetrics::TimePoint now) {
    sum_ = At(now) + amount;
    updated_ = now;
  }

 private:
  double sum_ = 0;
  ClusterMetrics::TimePoint updated_;
};

// A registry returns the family that it has when it is asked for one again.
struct RankSeries {
  frontend::SeriesFactory& make;
  frontend::SeriesFactory& make_routing;
  Labels labels;

  Gauge& ready = make.Gauges("rank_ready", "Whether the rank steps with its group.").Add(labels);
  Gauge& running = make.Gauges("rank_running_requests", "Requests in its batch.").Add(labels);
  Gauge& waiting = make.Gauges("rank_waiting_requests", "Requests in its queue.").Add(labels);
  Gauge& cache_usage =
      make.Gauges("rank_kv_cache_usage_ratio", "Share of its KV cache in use.").Add(labels);
  Gauge& expert_bytes = make.Gauges("rank_expert_bytes", "The experts that it holds.").Add(labels);
  Gauge& imbalance =
      make_routing
          .Gauges("expert_imbalance_ratio", "Its experts' recent rows, over its group's mean.")
          .Add(labels);
  Counter& exchange_time =
      make.Counters("exchange_seconds_total", "Time that its steps waited for other ranks.")
          .Add(labels);
  Histogram& step_time = make.Histograms("step_seconds", "How long its steps take.")
                             .Add(labels, frontend::Buckets(1000, 5));
  prometheus::Family<Counter>& expert_rows = make_routing.Counters(
      "expert_tokens_total", "Rows that it computed, by expert, over all layers.");

  std::map<int, Counter*> rows_by_expert;
  RecentSum recent_rows;
};

struct GroupSeries {
  frontend::SeriesFactory& make;
  Labels labels;

  Gauge& ready = make.Gauges("group_ready", "Whether the group can run requests.").Add(labels);
  Gauge& spare_ranks = make.Gauges("spare_ranks", "Further losses that it survives.").Add(labels);
  Counter& epochs = make.Counters("epochs_total", "Epochs that it has begun.").Add(labels);
  Counter& recoveries =
      make.Counters("recoveries_total", "Times that it was ready again after a fault.").Add(labels);
  Histogram& pauses = make.Histograms("pause_seconds", "From one ready epoch to the next.")
                          .Add(labels, frontend::Buckets(1000, 6));

  Counter& Losses(const char* reason) const {
    return make.Counters("rank_losses_total", "Ranks that it lost, by reason.")
        .Add(With(labels, "reason", reason));
  }
};

}  // namespace

struct ClusterMetrics::Series {
  frontend::SeriesFactory make;
  frontend::SeriesFactory make_routing;
  frontend::SeriesFactory make_by_layer;
  int group_size;
  const frontend::RequestMetrics& requests;
  bool hides_routing;

  std::string Routing() const { return make_routing.Serialize() + requests.ScrapeRouting(); }

  Gauge& serving = make.Gauges("serving", "Whether requests can be served.").Add({});
  std::vector<RankSeries> ranks;
  std::vector<GroupSeries> groups;
  std::vector<std::vector<Counter*>> rows_by_layer;
};

ClusterMetrics::ClusterMetrics(const std::string& model_name, const model::ModelDescription& model,
                               int rank_count, int group_size,
                               const frontend::RequestMetrics& requests, bool hides_routing)
    : series_(new Series{.make = {"conclave_", model_name},
                         .make_routing = {"conclave_", model_name},
                         .make_by_layer = {"conclave_", model_name},
                         .group_size = group_size,
                         .requests = requests,
                         .hides_routing = hides_routing}) {
  for (int rank = 0; rank < rank_count; ++rank) {
    const Labels group = {{"group", std::to_string(rank / group_size)}};
    series_->ranks.push_back(
        {series_->make, series_->make_routing, With(group, "rank", std::to_string(rank))});
    series_->ranks.back().imbalance.Set(1);
    if (rank % group_size != 0) continue;
    series_->groups.push_back({series_->make, group});
    for (const char* reason : kLossNames) series_->groups.back().Losses(reason);
  }
  auto& rows = series_->make_by_layer.Counters("layer_expert_tokens_total",
                                               "Rows that each expert of each layer computed.");
  for (const model::LayerSpec& layer : model.layers) {
    const Labels labels = {{"layer", std::to_string(series_->rows_by_layer.size())}};
    std::vector<Counter*>& counters = series_->rows_by_layer.emplace_back();
    for (int expert = 0; layer.moe() != nullptr && expert < layer.moe()->experts; ++expert) {
      counters.push_back(&rows.Add(With(labels, "expert", std::to_string(expert))));
    }
  }
}

ClusterMetrics::~ClusterMetrics() = default;

void ClusterMetrics::OnSteps(int rank, const control::StepStatistics& statistics, TimePoint now) {
  RankSeries& own = series_->ranks[rank];
  for (const float seconds : statistics.step_seconds()) own.step_time.Observe(seconds);
  own.exchange_time.Increment(statistics.exchange_seconds());
  double total = 0;
  for (const control::StepStatistics::ExpertRows& entry : statistics.expert_rows()) {
    const size_t layer = entry.layer();
    const size_t expert = entry.expert();
    const auto& by_layer = series_->rows_by_layer;
    if (layer >= by_layer.size() || expert >= by_layer[layer].size()) continue;
    Counter*& by_rank = own.rows_by_expert[entry.expert()];
    if (by_rank == nullptr) {
      by_rank = &own.expert_rows.Add(With(own.labels, "expert", std::to_string(expert)));
    }
    const auto rows = static_cast<double>(entry.rows());
    by_rank->Increment(rows);
    by_layer[layer][expert]->Increment(rows);
    total += rows;
  }
  own.recent_rows.Add(total, now);
}

void ClusterMetrics::OnRankLost(int rank, RankLoss loss) {
  const GroupSeries& group = series_->groups[rank / series_->group_size];
  group.Losses(kLossNames[static_cast<size_t>(loss)]).Increment();
}

void ClusterMetrics::OnEpoch(int group) { series_->groups[group].epochs.Increment(); }

void ClusterMetrics::OnResumed(int group, std::chrono::nanoseconds pause, bool after_fault) {
  series_->groups[group].pauses.Observe(frontend::Seconds(pause));
  if (after_fault) series_->groups[group].recoveries.Increment();
}

std::string ClusterMetrics::Scrape(const v1::Cluster& cluster, TimePoint now) {
  series_->serving.Set(cluster.serving() ? 1 : 0);
  for (const v1::Group& group : cluster.groups()) {
    series_->groups[group.group()].ready.Set(group.ready() ? 1 : 0);
    series_->groups[group.group()].spare_ranks.Set(group.spare_ranks());
  }
  std::vector<double> group_rows(cluster.groups_size());
  std::vector<int> ready_ranks(cluster.groups_size());
  for (const v1::Rank& rank : cluster.ranks()) {
    if (rank.state() != "ready") continue;
    group_rows[rank.group()] += series_->ranks[rank.rank()].recent_rows.At(now);
    ++ready_ranks[rank.group()];
  }
  for (const v1::Rank& rank : cluster.ranks()) {
    const RankSeries& own = series_->ranks[rank.rank()];
    const bool ready = rank.state() == "ready";
    own.ready.Set(ready ? 1 : 0);
    own.running.Set(rank.running_requests());
    own.waiting.Set(rank.waiting_requests());
    own.cache_usage.Set(rank.kv_cache_usage());
    own.expert_bytes.Set(static_cast<double>(rank.expert_bytes()));
    const double rows = group_rows[rank.group()];
    own.imbalance.Set(
        ready && rows >= 1 ? own.recent_rows.At(now) * ready_ranks[rank.group()] / rows : 1);
  }
  return series_->make.Serialize() + (series_->hides_routing ? "" : series_->Routing());
}

std::string ClusterMetrics::ScrapeExperts() const {
  return series_->make_by_layer.Serialize() + (series_->hides_routing ? series_->Routing() : "");
}

}  // namespace conclave::coordinator
