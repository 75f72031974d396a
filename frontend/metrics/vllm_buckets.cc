#include "frontend/metrics/vllm_buckets.h"

#include <charconv>
#include <cmath>

#include <fmt/core.h>

#include "frontend/metrics/series_factory.h"

namespace conclave::frontend {
namespace {

std::string Spell(double bound) {
  if (bound >= 1e6) return fmt::format("{:g}", bound);
  return bound == std::floor(bound) ? fmt::format("{:.1f}", bound) : fmt::format("{}", bound);
}

}  // namespace

VllmBuckets::VllmBuckets(int max_model_len) : request_tokens(Buckets(1, 10)) {
  std::erase_if(request_tokens, [=](double bound) { return bound > max_model_len; });
}

std::string WithVllmSpelling(std::string_view scrape) {
  constexpr std::string_view kLabel = ",le=\"";
  std::string result;
  for (size_t at = scrape.find(kLabel); at != std::string_view::npos; at = scrape.find(kLabel)) {
    result += scrape.substr(0, at + kLabel.size());
    scrape.remove_prefix(at + kLabel.size());
    double bound = 0;
    const auto [end, error] = std::from_chars(scrape.begin(), scrape.end(), bound);
    if (error != std::errc()) continue;  // +Inf
    result += Spell(bound);
    scrape.remove_prefix(end - scrape.begin());
  }
  return result.append(scrape);
}

}  // namespace conclave::frontend
