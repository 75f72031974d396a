#include "frontend/metrics/request_metrics.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "frontend/metrics/series_factory.h"
#include "frontend/metrics/vllm_buckets.h"

namespace conclave::frontend {
namespace {

using prometheus::Counter;
using prometheus::Gauge;
using prometheus::Histogram;

// As in vLLM, these exist only when speculation is on.
class DraftSeries {
 public:
  DraftSeries(SeriesFactory& make, int depth)
      : drafts_(make.Counters("spec_decode_num_drafts_total", "Runs of drafts verified.").Add({})),
        drafted_(make.Counters("spec_decode_num_draft_tokens_total", "Drafted tokens.").Add({})),
        accepted_(
            make.Counters("spec_decode_num_accepted_tokens_total", "Accepted drafts.").Add({})) {
    auto& family = make.Counters("spec_decode_num_accepted_tokens_per_pos_total",
                                 "Accepted drafts, by their place in the run.");
    for (int position = 0; position < depth; ++position) {
      by_position_.push_back(&family.Add({{"position", std::to_string(position)}}));
    }
  }

  void Count(const control::Progress& progress) {
    if (progress.drafted() == 0) return;
    drafts_.Increment();
    drafted_.Increment(progress.drafted());
    accepted_.Increment(progress.accepted());
    for (int position = 0; position < std::ssize(by_position_); ++position) {
      if (position < progress.accepted()) by_position_[position]->Increment();
    }
  }

  double drafted() const { return drafted_.Value(); }
  double accepted() const { return accepted_.Value(); }

 private:
  Counter& drafts_;
  Counter& drafted_;
  Counter& accepted_;
  std::vector<Counter*> by_position_;
};

// The sum over all ranks.
struct ClusterLoad {
  explicit ClusterLoad(const v1::Cluster& cluster) {
    for (const v1::Rank& rank : cluster.ranks()) {
      running += rank.running_requests();
      waiting += rank.waiting_requests();
      cache_tokens += rank.kv_cache_tokens();
      used_tokens += rank.kv_cache_usage() * static_cast<double>(rank.kv_cache_tokens());
    }
  }

  double cache_usage() const {
    return used_tokens / static_cast<double>(std::max<int64_t>(cache_tokens, 1));
  }

  int running = 0;
  int waiting = 0;
  int64_t cache_tokens = 0;
  double used_tokens = 0;
};

}  // namespace

struct RequestMetrics::Series {
  Series(const std::string& model_name, const control::EngineSettings& settings, int max_positions)
      : make("vllm:", model_name),
        make_own("conclave_", model_name),
        make_routing("conclave_", model_name),
        cache_labels{{"block_size", std::to_string(settings.block_size())},
                     {"cache_dtype", settings.cache_type()},
                     {"enable_prefix_caching", settings.prefix_caching() ? "True" : "False"}},
        block_size(settings.block_size()),
        has_tiers(settings.has_offloading()),
        buckets(settings.max_model_len() > 0 ? settings.max_model_len() : max_positions) {
    if (settings.speculation().depth() > 0) drafts.emplace(make, settings.speculation().depth());
  }

  SeriesFactory make;
  SeriesFactory make_own;  // for what vLLM has no name for
  SeriesFactory make_routing;
  prometheus::Labels cache_labels;
  int block_size;
  bool has_tiers;
  VllmBuckets buckets;
  std::optional<DraftSeries> drafts;

  Gauge& running = make.Gauges("num_requests_running", "Requests in a rank's batch.").Add({});
  Gauge& waiting = make.Gauges("num_requests_waiting", "Requests waiting for room.").Add({});
  prometheus::Family<Gauge>& waiting_by_reason =
      make.Gauges("num_requests_waiting_by_reason", "Waiting requests, by what they wait for.");
  Gauge& waiting_for_room = waiting_by_reason.Add({{"reason", "capacity"}});
  Gauge& deferred = waiting_by_reason.Add({{"reason", "deferred"}});
  Gauge& cache_usage =
      make.Gauges("kv_cache_usage_perc", "Share of the KV cache in use, from 0 to 1.").Add({});
  prometheus::Family<Gauge>& cache_config =
      make.Gauges("cache_config_info", "The KV cache's settings, as labels.");
  Gauge* cache_config_series = nullptr;

  Counter& prompt_tokens = make.Counters("prompt_tokens_total", "Prompt tokens.").Add({});
  Counter& cached_tokens =
      make.Counters("prompt_tokens_cached_total", "Prompt tokens taken from the prefix cache.")
          .Add({});
  prometheus::Family<Counter>& by_source =
      make.Counters("prompt_tokens_by_source_total", "Prompt tokens, by where they came from.");
  Counter& computed_here = by_source.Add({{"source", "local_compute"}});
  Counter& found_here = by_source.Add({{"source", "local_cache_hit"}});
  Counter& transferred = by_source.Add({{"source", "external_kv_transfer"}});
  Counter& generation_tokens =
      make.Counters("generation_tokens_total", "Generated tokens.").Add({});
  Counter& preemptions =
      make.Counters("num_preemptions_total", "Times a request gave up its KV cache.").Add({});
  Counter& prefix_queries =
      make.Counters("prefix_cache_queries_total", "Tokens looked up in the prefix cache.").Add({});
  Counter& prefix_hits =
      make.Counters("prefix_cache_hits_total", "Tokens found in the prefix cache.").Add({});
  Counter& external_queries = make.Counters("external_prefix_cache_queries_total",
                                            "Tokens looked up in the tiers below the device.")
                                  .Add({});
  Counter& external_hits = make.Counters("external_prefix_cache_hits_total",
                                         "Tokens found in the tiers below the device.")
                               .Add({});
  prometheus::Family<Counter>& ended =
      make.Counters("request_success_total", "Requests that have ended, by reason.");
  Counter& stopped = ended.Add({{"finished_reason", "stop"}});
  Counter& cut_off = ended.Add({{"finished_reason", "length"}});
  Counter& aborted = ended.Add({{"finished_reason", "abort"}});
  Counter& failed = ended.Add({{"finished_reason", "error"}});

  Histogram& first_token_time = make.OneHistogram(
      "time_to_first_token_seconds", buckets.first_token, "From arrival to the first token.");
  Histogram& inter_token_time = make.OneHistogram(
      "inter_token_latency_seconds", buckets.between_tokens, "Between a request's outputs.");
  Histogram& time_per_token =
      make.OneHistogram("request_time_per_output_token_seconds", buckets.between_tokens,
                        "A request's mean time for tokens after the first.");
  Histogram& total_time = make.OneHistogram("e2e_request_latency_seconds", buckets.request_time,
                                            "From arrival to the last token.");
  Histogram& queue_time = make.OneHistogram("request_queue_time_seconds", buckets.request_time,
                                            "From arrival to the first step.");
  Histogram& prefill_time = make.OneHistogram("request_prefill_time_seconds", buckets.request_time,
                                              "From the first step to the first token.");
  Histogram& decode_time = make.OneHistogram("request_decode_time_seconds", buckets.request_time,
                                             "From the first token to the last.");
  Histogram& inference_time =
      make.OneHistogram("request_inference_time_seconds", buckets.request_time,
                        "From the first step to the last token.");

  Histogram& prompt_sizes = make.OneHistogram("request_prompt_tokens", buckets.request_tokens,
                                              "Prompt tokens of a request.");
  Histogram& output_sizes = make.OneHistogram("request_generation_tokens", buckets.request_tokens,
                                              "Generated tokens of a request.");
  Histogram& max_tokens = make.OneHistogram("request_params_max_tokens", buckets.request_tokens,
                                            "A request's max_tokens.");
  Histogram& longest_choices =
      make.OneHistogram("request_max_num_generation_tokens", buckets.request_tokens,
                        "Generated tokens of a prompt's longest choice.");
  Histogram& choice_counts =
      make.OneHistogram("request_params_n", buckets.choices, "A request's n.");
  Histogram& step_sizes =
      make.OneHistogram("iteration_tokens_total", buckets.step_tokens, "Tokens in a rank's step.");
  Histogram& active_experts =
      make_routing
          .Histograms("active_experts", "A rank's experts with rows, in one layer of one step.")
          .Add({}, Buckets(1, 3));

  Counter& resumed =
      make_own.Counters("resumed_requests_total", "Times a request moved to another rank.").Add({});
  prometheus::Family<Counter>& abandoned =
      make_own.Counters("abandoned_requests_total", "Requests that faults ended, by reason.");
  Counter& timed_out = abandoned.Add({{"reason", "timeout"}});
  Counter& convicted = abandoned.Add({{"reason", "suspect"}});
  Gauge& memory = make_own.Gauges("request_memory_bytes", "What open requests hold.").Add({});
  Gauge& memory_limit =
      make_own.Gauges("request_memory_limit_bytes", "What open requests may hold.").Add({});
};

RequestMetrics::RequestMetrics(const std::string& model_name,
                               const control::EngineSettings& settings, int max_positions)
    : series_(std::make_unique<Series>(model_name, settings, max_positions)), tiers_(model_name) {}

RequestMetrics::~RequestMetrics() = default;

void RequestMetrics::OnStep(const control::StepReport& report) {
  series_->preemptions.Increment(report.preemptions());
  series_->prefix_queries.Increment(report.prefix_query_tokens());
  series_->prefix_hits.Increment(report.prefix_hit_tokens());
  if (series_->has_tiers) {
    series_->external_queries.Increment(report.prefix_query_tokens() - report.prefix_hit_tokens());
    for (const control::Progress& progress : report.progress()) {
      series_->external_hits.Increment(progress.fetched_tokens());
    }
  }
  if (report.computed_tokens() > 0) series_->step_sizes.Observe(report.computed_tokens());
  for (const int count : report.active_experts()) series_->active_experts.Observe(count);
  if (!series_->drafts) return;
  for (const control::Progress& progress : report.progress()) series_->drafts->Count(progress);
}

void RequestMetrics::OnReply(const v1::GenerateReply& reply, Clock::time_point now,
                             RequestTimes& times) {
  const int tokens = reply.usage().completion_tokens();
  series_->generation_tokens.Increment(tokens - std::exchange(times.tokens, tokens));
  if (times.last_token) {
    series_->inter_token_time.Observe(Seconds(now - *times.last_token));
  } else {
    times.first_token = now;
    series_->first_token_time.Observe(Seconds(now - times.arrival));
    series_->prompt_tokens.Increment(reply.usage().prompt_tokens());
    series_->cached_tokens.Increment(reply.usage().cached_tokens());
    series_->found_here.Increment(reply.usage().cached_tokens() - times.fetched_tokens);
    series_->transferred.Increment(times.fetched_tokens);
    series_->computed_here.Increment(reply.usage().prompt_tokens() - reply.usage().cached_tokens());
  }
  times.last_token = now;
}

void RequestMetrics::OnFinished(const v1::GenerateReply& last, int max_tokens,
                                const RequestTimes& times) {
  Series& series = *series_;
  (last.finish_reason() == v1::FINISH_REASON_LENGTH ? series.cut_off : series.stopped).Increment();
  const int generated = last.usage().completion_tokens();
  series.prompt_sizes.Observe(last.usage().prompt_tokens());
  series.output_sizes.Observe(generated);
  series.max_tokens.Observe(max_tokens);

  const double decoding = Seconds(*times.last_token - *times.first_token);
  series.total_time.Observe(Seconds(*times.last_token - times.arrival));
  series.queue_time.Observe(Seconds(*times.scheduled - times.arrival));
  series.prefill_time.Observe(Seconds(*times.first_token - *times.scheduled));
  series.decode_time.Observe(decoding);
  series.inference_time.Observe(Seconds(*times.last_token - *times.scheduled));
  if (generated > 1) series.time_per_token.Observe(decoding / (generated - 1));
}

void RequestMetrics::OnPromptAnswered(int choices, int most_tokens) {
  series_->choice_counts.Observe(choices);
  series_->longest_choices.Observe(most_tokens);
}

void RequestMetrics::OnAborted() { series_->aborted.Increment(); }

void RequestMetrics::OnFailed() { series_->failed.Increment(); }

void RequestMetrics::OnResumed() { series_->resumed.Increment(); }

void RequestMetrics::OnAbandoned(Abandonment why) {
  (why == Abandonment::kTimeout ? series_->timed_out : series_->convicted).Increment();
}

void RequestMetrics::SetRequestMemory(size_t held_bytes, size_t limit_bytes) {
  series_->memory.Set(static_cast<double>(held_bytes));
  series_->memory_limit.Set(static_cast<double>(limit_bytes));
}

Activity RequestMetrics::Summarize(const v1::Cluster& cluster, int unassigned) const {
  const Series& series = *series_;
  const ClusterLoad load(cluster);
  return {.computed_prompt_tokens = series.computed_here.Value(),
          .generated_tokens = series.generation_tokens.Value(),
          .finished = series.stopped.Value() + series.cut_off.Value() + series.aborted.Value() +
                      series.failed.Value(),
          .preemptions = series.preemptions.Value(),
          .prefix_queries = series.prefix_queries.Value(),
          .prefix_hits = series.prefix_hits.Value() + series.external_hits.Value(),
          .drafted_tokens = series.drafts ? series.drafts->drafted() : 0,
          .accepted_drafts = series.drafts ? series.drafts->accepted() : 0,
          .running = load.running,
          .waiting = load.waiting + unassigned,
          .cache_usage = load.cache_usage()};
}

std::string RequestMetrics::Scrape(const v1::Cluster& cluster, int unassigned) {
  Series& series = *series_;
  const ClusterLoad load(cluster);
  series.running.Set(load.running);
  series.waiting.Set(load.waiting + unassigned);
  series.waiting_for_room.Set(load.waiting);
  series.deferred.Set(unassigned);
  series.cache_usage.Set(load.cache_usage());

  // The number of blocks is a label, and changes with the membership.
  series.cache_config.Remove(series.cache_config_series);
  series.cache_labels["num_gpu_blocks"] = std::to_string(load.cache_tokens / series.block_size);
  series.cache_config_series = &series.cache_config.Add(series.cache_labels);
  series.cache_config_series->Set(1);
  return WithVllmSpelling(series.make.Serialize()) + series.make_own.Serialize();
}

std::string RequestMetrics::ScrapeRouting() const { return series_->make_routing.Serialize(); }

}  // namespace conclave::frontend
