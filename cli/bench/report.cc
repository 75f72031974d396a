#include "cli/bench/report.h"

#include <cmath>
#include <span>

#include <fmt/core.h>
#include <nlohmann/json.hpp>

#include "base/json.h"

namespace conclave::cli {
namespace {

constexpr size_t kMostReasonsShown = 10;

struct Total {
  const char* key;
  const char* title;
  double value = 0;
  bool is_count = false;
};

std::vector<Total> TotalsOf(const LoadResult& load, const Summary& summary) {
  const auto count = [](const char* key, const char* title, int64_t value) {
    return Total{key, title, static_cast<double>(value), /*is_count=*/true};
  };
  const auto rate = [&](const char* key, const char* title, int64_t value) {
    return Total{key, title, static_cast<double>(value) / load.seconds};
  };
  const auto percent = [](const char* key, const char* title, int64_t part, int64_t whole) {
    return Total{key, title, 100 * static_cast<double>(part) / static_cast<double>(whole)};
  };
  std::vector<Total> totals = {
      count("completed", "Successful requests", summary.completed),
      count("failed", "Failed requests", summary.failed),
      count("max_concurrent_requests", "Most in flight", load.peak_concurrency),
      {"duration", "Duration (s)", load.seconds},
      count("total_input_tokens", "Input tokens", summary.input_tokens),
      count("total_cached_tokens", "Cached input tokens", summary.cached_tokens),
      count("total_output_tokens", "Output tokens", summary.output_tokens),
      rate("request_throughput", "Requests/s", summary.completed),
      rate("output_throughput", "Output tokens/s", summary.output_tokens),
      rate("total_token_throughput", "All tokens/s", summary.input_tokens + summary.output_tokens)};
  if (summary.input_tokens > 0) {
    totals.push_back(percent("cache_hit_percent", "Cache hit rate (%)", summary.cached_tokens,
                             summary.input_tokens));
  }
  if (summary.reusable_tokens > 0) {
    totals.push_back(
        count("total_reusable_tokens", "Reusable input tokens", summary.reusable_tokens));
    totals.push_back(percent("reused_percent", "Of those, reused (%)", summary.reused_tokens,
                             summary.reusable_tokens));
  }
  if (summary.good) totals.push_back(rate("request_goodput", "Good requests/s", *summary.good));
  return totals;
}

// JSON has no infinity.
OrderedJson Unbounded(double value) {
  return std::isinf(value) ? OrderedJson("inf") : OrderedJson(value);
}

// One list for each figure, with an item for each request. Times are in seconds.
OrderedJson DetailsOf(const LoadResult& load) {
  OrderedJson json = OrderedJson::object();
  for (const Measurement& request : load.requests) {
    const bool ok = request.error.empty();
    const std::optional<double> per_token = ok ? request.TimePerOutputToken() : std::nullopt;
    json["start_times"].push_back(request.sent);
    json["queue_times"].push_back(request.sent - request.due);
    json["input_lens"].push_back(request.input_tokens);
    json["output_lens"].push_back(request.output_tokens);
    json["ttfts"].push_back(ok ? OrderedJson(request.TimeToFirstToken()) : OrderedJson());
    json["tpots"].push_back(per_token ? OrderedJson(*per_token) : OrderedJson());
    json["itls"].push_back(ok ? request.InterTokenLatencies() : std::vector<double>());
    json["latencies"].push_back(request.Latency());
    json["errors"].push_back(request.error);
  }
  return json;
}

}  // namespace

std::string BenchReport::AsTable() const {
  std::string text;
  for (const Total& total : TotalsOf(load, summary)) {
    text += fmt::format("{:<22}{:>11.{}f}\n", total.title, total.value, total.is_count ? 0 : 2);
  }
  if (!summary.distributions.empty()) {
    text += fmt::format("\n{:<22}{:>11}{:>11}", "Milliseconds", "Mean", "Median");
    for (const double percent : flags.percentiles) {
      text += fmt::format("{:>11}", fmt::format("P{:g}", percent));
    }
    text += '\n';
  }
  for (const Distribution& row : summary.distributions) {
    text += fmt::format("{:<22}{:>11.2f}{:>11.2f}", row.title, row.mean, row.median);
    for (const double value : row.percentiles) text += fmt::format("{:>11.2f}", value);
    text += '\n';
  }
  if (!summary.failures.empty() || !summary.warnings.empty()) text += '\n';
  const size_t shown = std::min(summary.failures.size(), kMostReasonsShown);
  for (const auto& [reason, count] : std::span(summary.failures).first(shown)) {
    text += fmt::format("{} failed: {}\n", count, reason);
  }
  if (shown < summary.failures.size()) {
    text += fmt::format("The JSON has {} more reasons.\n", summary.failures.size() - shown);
  }
  for (const std::string& warning : summary.warnings) text += fmt::format("warning: {}\n", warning);
  return text;
}

std::string BenchReport::AsJson() const {
  OrderedJson json;
  // First, so that none can replace a figure.
  for (const std::string& item : flags.metadata) {
    json[item.substr(0, item.find('='))] = item.substr(item.find('=') + 1);
  }
  json["date"] = date;
  json["label"] = flags.label;
  json["backend"] = flags.backend;
  json["model_id"] = model;
  json["num_prompts"] = flags.prompts;
  json["seed"] = flags.seed;
  json["request_rate"] = Unbounded(flags.request_rate);
  json["burstiness"] = Unbounded(flags.burstiness);
  json["max_concurrency"] =
      flags.max_concurrency > 0 ? OrderedJson(flags.max_concurrency) : OrderedJson();
  for (const Total& total : TotalsOf(load, summary)) {
    json[total.key] =
        total.is_count ? OrderedJson(std::llround(total.value)) : OrderedJson(total.value);
  }
  for (const Distribution& row : summary.distributions) {
    json[fmt::format("mean_{}_ms", row.key)] = row.mean;
    json[fmt::format("median_{}_ms", row.key)] = row.median;
    json[fmt::format("std_{}_ms", row.key)] = row.deviation;
    for (size_t i = 0; i < row.percentiles.size(); ++i) {
      json[fmt::format("p{:g}_{}_ms", flags.percentiles[i], row.key)] = row.percentiles[i];
    }
  }
  json["failures"] = OrderedJson::array();
  for (const auto& [reason, count] : summary.failures) {
    json["failures"].push_back({{"reason", reason}, {"count", count}});
  }
  json["warnings"] = summary.warnings;
  if (flags.save_detailed) json.update(DetailsOf(load));
  return json.dump(-1, ' ', /*ensure_ascii=*/false, OrderedJson::error_handler_t::replace) + '\n';
}

}  // namespace conclave::cli
