// The metrics of the KV cache's tiers in host memory and on disk.
#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "conclave/control/control.pb.h"

namespace conclave::frontend {

class TierMetrics {
 public:
  explicit TierMetrics(const std::string& model_name);
  ~TierMetrics();

  void OnNews(const control::CacheNews& news);
  // The text format. The arguments are what the tiers of all machines hold.
  std::string Scrape(int64_t host_tokens, int64_t disk_tokens);

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace conclave::frontend
