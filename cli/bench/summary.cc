#include "cli/bench/summary.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include <fmt/core.h>

namespace conclave::cli {
namespace {

constexpr double kBusyCoreShare = 0.9;
constexpr double kSuspectCacheShare = 0.1;

double Percentile(const std::vector<double>& sorted, double percent) {
  const double place = percent / 100 * static_cast<double>(sorted.size() - 1);
  const auto below = static_cast<size_t>(place);
  return std::lerp(sorted[below], sorted[std::min(below + 1, sorted.size() - 1)],
                   place - static_cast<double>(below));
}

Distribution Describe(const char* key, const char* title, std::vector<double> seconds,
                      const std::vector<double>& percents) {
  std::vector<double> samples = std::move(seconds);
  for (double& sample : samples) sample *= 1000;
  std::ranges::sort(samples);
  const auto count = static_cast<double>(samples.size());
  Distribution distribution = {.key = key, .title = title, .median = Percentile(samples, 50)};
  distribution.mean = std::accumulate(samples.begin(), samples.end(), 0.0) / count;
  double squares = 0;
  for (const double sample : samples) squares += std::pow(sample - distribution.mean, 2);
  distribution.deviation = std::sqrt(squares / count);
  for (const double percent : percents) {
    distribution.percentiles.push_back(Percentile(samples, percent));
  }
  return distribution;
}

using Successes = std::vector<const Measurement*>;

std::vector<Distribution> DescribeAll(const BenchFlags& flags, const Successes& requests) {
  std::vector<double> first, per_token, between, whole, queued;
  for (const Measurement* request : requests) {
    first.push_back(request->TimeToFirstToken());
    if (const auto time = request->TimePerOutputToken()) per_token.push_back(*time);
    const std::vector<double> latencies = request->InterTokenLatencies();
    between.insert(between.end(), latencies.begin(), latencies.end());
    whole.push_back(request->Latency());
    if (!std::isinf(flags.request_rate)) queued.push_back(request->sent - request->due);
  }
  std::vector<Distribution> distributions;
  const auto add = [&](const char* key, const char* title, std::vector<double>& seconds) {
    if (seconds.empty()) return;
    distributions.push_back(Describe(key, title, std::move(seconds), flags.percentiles));
  };
  add("ttft", "Time to first token", first);
  add("tpot", "Time per output token", per_token);
  add("itl", "Inter-token latency", between);
  add("e2el", "End-to-end latency", whole);
  add("client_queue_time", "Wait before sending", queued);
  return distributions;
}

bool IsGood(const Measurement& request, const std::map<std::string, double>& limits_ms) {
  return std::ranges::all_of(limits_ms, [&](const auto& limit) {
    const double seconds = limit.first == "ttft"   ? request.TimeToFirstToken()
                           : limit.first == "tpot" ? request.TimePerOutputToken().value_or(0)
                                                   : request.Latency();
    return 1000 * seconds <= limit.second;
  });
}

void WarnOfRequests(const BenchFlags& flags, const Successes& requests, Summary& summary) {
  const auto warn = [&](const char* text, auto applies) {
    const auto count =
        std::ranges::count_if(requests, [&](const Measurement* each) { return applies(*each); });
    if (count > 0) {
      summary.warnings.push_back(fmt::format("{} of {} replies {}", count, requests.size(), text));
    }
  };
  warn("had no usage, so each event counts as one token",
       [](const Measurement& request) { return !request.has_usage; });
  warn("did not say which event held how many tokens, so inter-token latency is between events",
       [](const Measurement& request) {
         return !request.chunks_are_counted && request.output_tokens > std::ssize(request.chunks);
       });
  warn("were shorter than was asked for, despite ignore_eos", [&](const Measurement& request) {
    return flags.ignore_eos && request.has_usage && request.output_tokens < request.asked_tokens;
  });
}

}  // namespace

Summary Summarize(const BenchFlags& flags, const LoadResult& load) {
  Summary summary;
  Successes successes;
  std::map<std::string, int> failures;
  if (!flags.goodput_ms.empty()) summary.good = 0;
  for (const Measurement& request : load.requests) {
    if (!request.error.empty()) {
      ++summary.failed;
      ++failures[request.error];
      continue;
    }
    ++summary.completed;
    successes.push_back(&request);
    summary.input_tokens += request.input_tokens;
    summary.cached_tokens += request.cached_tokens;
    const int64_t reusable = std::min(request.reusable_tokens, request.input_tokens);
    summary.reusable_tokens += reusable;
    summary.reused_tokens += std::min(reusable, request.cached_tokens);
    summary.output_tokens += request.output_tokens;
    if (summary.good && IsGood(request, flags.goodput_ms)) ++*summary.good;
  }
  summary.failures.assign(failures.begin(), failures.end());
  std::ranges::stable_sort(summary.failures, std::greater(), &std::pair<std::string, int>::second);
  summary.distributions = DescribeAll(flags, successes);

  WarnOfRequests(flags, successes, summary);
  const int64_t shared_tokens = int64_t{flags.prefix_tokens} * summary.completed;
  if (flags.conversations.empty() &&
      static_cast<double>(summary.cached_tokens - shared_tokens) >
          kSuspectCacheShare * static_cast<double>(summary.input_tokens)) {
    summary.warnings.emplace_back(
        "the server had cached more than the shared prefix; if it has seen these prompts, change "
        "--seed");
  }
  if (load.seconds > 1 && load.cpu_seconds > kBusyCoreShare * load.seconds) {
    summary.warnings.emplace_back("the benchmark kept a core busy, so it may itself be the limit");
  }
  return summary;
}

}  // namespace conclave::cli
