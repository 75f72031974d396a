#include "frontend/metrics/tier_metrics.h"

#include "frontend/metrics/series_factory.h"

namespace conclave::frontend {

struct TierMetrics::Series {
  struct Tier {
    prometheus::Gauge& tokens;
    prometheus::Counter& read_bytes;
    prometheus::Counter& written_bytes;
    prometheus::Counter& failed_reads;
    prometheus::Counter& failed_writes;
  };

  explicit Series(const std::string& model_name) : make("conclave_", model_name) {}

  Tier TierNamed(const std::string& name) {
    const prometheus::Labels reading = {{"tier", name}, {"operation", "read"}};
    const prometheus::Labels writing = {{"tier", name}, {"operation", "write"}};
    return {tokens.Add({{"tier", name}}), bytes.Add(reading), bytes.Add(writing),
            failures.Add(reading), failures.Add(writing)};
  }

  SeriesFactory make;
  prometheus::Family<prometheus::Gauge>& tokens =
      make.Gauges("kv_tier_tokens", "Tokens that a lower tier of the KV cache holds.");
  prometheus::Family<prometheus::Counter>& bytes =
      make.Counters("kv_tier_bytes_total", "Bytes of pages read from a tier, or written to it.");
  prometheus::Family<prometheus::Counter>& failures =
      make.Counters("kv_tier_failures_total", "Pages that failed their check, or their write.");
  Tier host = TierNamed("host");
  Tier disk = TierNamed("disk");
};

TierMetrics::TierMetrics(const std::string& model_name)
    : series_(std::make_unique<Series>(model_name)) {}

TierMetrics::~TierMetrics() = default;

void TierMetrics::OnNews(const control::CacheNews& news) {
  for (const control::CacheNews::Tier& told : news.tiers()) {
    const Series::Tier& tier = told.on_disk() ? series_->disk : series_->host;
    tier.read_bytes.Increment(static_cast<double>(told.read_bytes()));
    tier.written_bytes.Increment(static_cast<double>(told.written_bytes()));
    tier.failed_reads.Increment(told.failed_reads());
    tier.failed_writes.Increment(told.failed_writes());
  }
}

std::string TierMetrics::Scrape(int64_t host_tokens, int64_t disk_tokens) {
  series_->host.tokens.Set(static_cast<double>(host_tokens));
  series_->disk.tokens.Set(static_cast<double>(disk_tokens));
  return series_->make.Serialize();
}

}  // namespace conclave::frontend
