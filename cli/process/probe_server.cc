#include "cli/process/probe_server.h"

#include <algorithm>
#include <array>

#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"
#include "cli/process/supervisor.h"

namespace conclave::cli {
namespace {

// Each returns what is wrong with a worker, or nothing.

std::string_view WhyNotLive(const worker::Vitals& vitals) {
  return vitals.silent_seconds > 3 * kSecondsUntilFrozen ? "is frozen, and cannot be killed" : "";
}

std::string_view WhyNotStarted(const worker::Vitals& vitals) {
  return vitals.has_loaded ? "" : "has not loaded its weights yet";
}

std::string_view WhyNotReady(const worker::Vitals& vitals) {
  constexpr int kSecondsUntilDoubted = 3;
  constexpr std::array<std::string_view, 4> kStages = {"has no rank", "is loading",
                                                       "is waiting for its group", ""};
  if (vitals.draining) return "is draining";
  if (vitals.silent_seconds > kSecondsUntilDoubted) return "is frozen";
  return kStages[static_cast<size_t>(vitals.stage.load())];
}

class Probes final : public net::HttpHandler {
 public:
  explicit Probes(std::span<const worker::Vitals> workers) : workers_(workers) {}

  void Handle(net::HttpRequest request,
              const std::shared_ptr<net::HttpResponder>& responder) override {
    struct Probe {
      std::string_view path;
      std::string_view (*fault)(const worker::Vitals&);
    };
    static constexpr std::array kProbes = {Probe{"/live", WhyNotLive},
                                           Probe{"/started", WhyNotStarted},
                                           Probe{"/health", WhyNotReady}};

    const auto* probe = std::ranges::find(kProbes, request.path, &Probe::path);
    if (probe == kProbes.end()) {
      return Refuse({}, 404, "a worker has /live, /started and /health", *responder);
    }
    std::string faults;
    for (size_t index = 0; index < workers_.size(); ++index) {
      const std::string_view fault = probe->fault(workers_[index]);
      if (!fault.empty()) faults += fmt::format("worker {} {}\n", index, fault);
    }
    responder->Respond(faults.empty() ? 200 : 503, "text/plain", faults);
  }

  void Refuse(std::string_view /*route*/, int status, std::string_view reason,
              net::HttpResponder& responder) override {
    responder.Respond(status, "text/plain", fmt::format("{}\n", reason));
  }

 private:
  std::span<const worker::Vitals> workers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<ProbeServer>> ProbeServer::Start(
    net::Endpoint endpoint, std::span<const worker::Vitals> workers) {
  auto server = std::make_unique<ProbeServer>();
  auto http = net::ListenForHttp(endpoint, {}, std::make_unique<Probes>(workers), server->loop_);
  RETURN_IF_ERROR(WithContext(http.status(), "--health-port"));
  server->http_ = *std::move(http);
  server->thread_ = std::jthread(&net::EventLoop::Run, &server->loop_);
  spdlog::info("answering probes on {}", Printable(endpoint.ToString()));
  return server;
}

}  // namespace conclave::cli
