// Counts how each HTTP request and gRPC call of a client ended.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/status.h>

namespace conclave::frontend {

// Stands for whatever a client asked for that the server does not have.
inline constexpr std::string_view kNoRoute = "none";

// May be used from any thread. A `route` becomes a label, so it must be one of a fixed few, and
// never a client's own text.
class ResponseMetrics {
 public:
  explicit ResponseMetrics(const std::string& model_name);
  ~ResponseMetrics();

  // These start a route's series of success and of shed load at 0, since Prometheus sees no
  // increase in a series' first sample.
  void ExpectHttp(std::string_view route);
  void ExpectGrpc(std::string_view route);

  // `status` was in the status line. `outcome` differs from it if the response then failed.
  void OnHttp(std::string_view route, std::string_view method, int status, int outcome);
  void OnGrpc(std::string_view route, absl::StatusCode code);

  // How many were answered 429 or RESOURCE_EXHAUSTED.
  int64_t shed() const;
  // The text format.
  std::string Scrape() const;

 private:
  struct Series;
  std::unique_ptr<Series> series_;
};

}  // namespace conclave::frontend
