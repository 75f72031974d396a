#include "frontend/metrics/response_metrics.h"

#include <algorithm>
#include <array>
#include <atomic>

#include "frontend/metrics/series_factory.h"

namespace conclave::frontend {
namespace {

using prometheus::Counter;

std::string_view MethodLabel(std::string_view method) {
  constexpr std::array<std::string_view, 7> kMethods = {"GET",    "HEAD",  "POST",   "PUT",
                                                        "DELETE", "PATCH", "OPTIONS"};
  return std::ranges::count(kMethods, method) > 0 ? method : "other";
}

}  // namespace

struct ResponseMetrics::Series {
  SeriesFactory make;
  SeriesFactory make_plain;  // vLLM's HTTP server knows no model or engine
  std::atomic<int64_t> shed = 0;

  prometheus::Family<Counter>& by_class =
      make_plain.Counters("http_requests_total", "HTTP requests, by the class of their status.");
  prometheus::Family<Counter>& http =
      make.Counters("http_responses_total", "HTTP requests, by how they ended.");
  prometheus::Family<Counter>& grpc =
      make.Counters("grpc_responses_total", "Clients' gRPC calls, by how they ended.");

  Counter& ByClass(std::string_view route, std::string_view method, int status) const {
    return by_class.Add({{"handler", std::string(route)},
                         {"method", std::string(MethodLabel(method))},
                         {"status", std::to_string(status / 100) + "xx"}});
  }
  Counter& Http(std::string_view route, int code) const {
    return http.Add({{"route", std::string(route)}, {"code", std::to_string(code)}});
  }
  Counter& Grpc(std::string_view route, absl::StatusCode code) const {
    return grpc.Add({{"route", std::string(route)}, {"code", absl::StatusCodeToString(code)}});
  }
};

ResponseMetrics::ResponseMetrics(const std::string& model_name)
    : series_(new Series{.make = {"conclave_", model_name}}) {}

ResponseMetrics::~ResponseMetrics() = default;

void ResponseMetrics::ExpectHttp(std::string_view route) {
  for (const int status : {200, 429, 503}) {
    series_->ByClass(route, "POST", status);
    series_->Http(route, status);
  }
}

void ResponseMetrics::ExpectGrpc(std::string_view route) {
  using enum absl::StatusCode;
  for (const absl::StatusCode code : {kOk, kResourceExhausted, kUnavailable}) {
    series_->Grpc(route, code);
  }
}

void ResponseMetrics::OnHttp(std::string_view route, std::string_view method, int status,
                             int outcome) {
  series_->ByClass(route, method, status).Increment();
  series_->Http(route, outcome).Increment();
  if (outcome == 429) ++series_->shed;
}

void ResponseMetrics::OnGrpc(std::string_view route, absl::StatusCode code) {
  series_->Grpc(route, code).Increment();
  if (code == absl::StatusCode::kResourceExhausted) ++series_->shed;
}

int64_t ResponseMetrics::shed() const { return series_->shed; }

std::string ResponseMetrics::Scrape() const {
  return series_->make_plain.Serialize() + series_->make.Serialize();
}

}  // namespace conclave::frontend
