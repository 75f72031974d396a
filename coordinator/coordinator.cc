#include "coordinator/coordinator.h"

#include <malloc.h>

#include <csignal>
#include <functional>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/status.h"
#include "coordinator/worker_service.h"
#include "frontend/http/routes.h"
#include "frontend/rpc/client_services.h"

namespace conclave::coordinator {
namespace {

template <typename Listener>
absl::StatusOr<Listener> NamingFlag(std::string_view flag, absl::StatusOr<Listener> listener) {
  RETURN_IF_ERROR(WithContext(listener.status(), flag));
  return listener;
}

// glibc would raise both thresholds as large blocks are freed, until each thread's arena kept
// 64 MiB for good. And what one arena has freed is of no use to another.
void KeepLittleFreedMemory() {
  constexpr int kThresholdBytes = 1 << 20;
  constexpr int kArenas = 2;
  mallopt(M_MMAP_THRESHOLD, kThresholdBytes);
  mallopt(M_TRIM_THRESHOLD, kThresholdBytes);
  mallopt(M_ARENA_MAX, kArenas);
}

// Free pages amid those in use go back to the system only when it is asked for.
void ReturnFreedMemory(MemoryBudget& budget, net::EventLoop& loop) {
  constexpr size_t kWorthReturningBytes = 8 << 20;
  if (budget.peak() < budget.used() + kWorthReturningBytes) return;
  budget.ForgetPeak();
  loop.Offload([] {
    malloc_trim(0);
    return [] {};
  });
}

}  // namespace

Coordinator::Coordinator(CoordinatorOptions options, frontend::ServedModel model)
    : options_(std::move(options)), model_(std::move(model)), core_(options_, model_, loop_) {}

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Listen(CoordinatorOptions options,
                                                                 frontend::ServedModel model) {
  model.checkpoint.reset();
  // The allocator would keep the pages of the headers, and of the JSON that was parsed.
  malloc_trim(0);
  KeepLittleFreedMemory();
  std::unique_ptr<Coordinator> self(new Coordinator(std::move(options), std::move(model)));
  CoordinatorOptions& chosen = self->options_;
  frontend::FrontEndOptions& front = chosen.front_end;
  frontend::FrontEnd& front_end = self->core_.front_end();
  net::EventLoop& loop = self->loop_;
  std::unique_ptr<net::HttpHandler> routes =
      frontend::MakeRoutes(front_end, front_end.response_metrics(), loop);
  ASSIGN_OR_RETURN(self->http_, NamingFlag("--port", net::ListenForHttp(front.http, front.ports,
                                                                        std::move(routes), loop)));
  if (front.kv_events) {
    ASSIGN_OR_RETURN(
        self->kv_events_,
        NamingFlag("--kv-events-config",
                   frontend::EventPublisher::Open(*front.kv_events, front.http.host,
                                                  chosen.rank_count, chosen.engine.block_size())));
    front_end.requests().caches().set_listener(
        std::bind_front(&frontend::EventPublisher::Publish, self->kv_events_.get()));
  }
  if (!front.grpc.disabled) {
    ASSIGN_OR_RETURN(
        self->clients_,
        NamingFlag("--grpc-port", frontend::ListenForClients(front, chosen.engine, front_end,
                                                             front_end.response_metrics(), loop)));
  }
  ASSIGN_OR_RETURN(
      self->workers_,
      NamingFlag("--control-port", ListenForWorkers(chosen, self->core_.keeper(), loop)));
  return self;
}

absl::Status Coordinator::Run() {
  loop_.OnTermination([this](int signal) { OnSignal(signal); });
  loop_.Every(kTickPeriod, [this] {
    core_.keeper().Tick();
    StopIfDrained();
  });
  if (options_.front_end.log_stats) {
    loop_.Every(frontend::ActivityLog::kPeriod, [this] { core_.front_end().LogActivity(); });
  }
  loop_.Every(std::chrono::seconds(1), [this, budget = core_.front_end().memory()]() mutable {
    ReturnFreedMemory(budget, loop_);
  });
  loop_.Run();
  return *stop_reason_;
}

void Coordinator::OnSignal(int signal) {
  if (signal != SIGTERM || drain_deadline_) return Stop(absl::OkStatus());
  const std::chrono::milliseconds patience(options_.deadlines.drain_timeout_ms());
  spdlog::info("draining: open requests have {} s to finish", patience / std::chrono::seconds(1));
  drain_deadline_ = frontend::Clock::now() + patience;
  core_.keeper().RefuseNewRequests();
  StopIfDrained();
}

void Coordinator::StopIfDrained() {
  if (!drain_deadline_) return;
  const bool busy = http_->busy() || (clients_ && clients_->busy());
  if (!busy || frontend::Clock::now() >= *drain_deadline_) Stop(absl::OkStatus());
}

void Coordinator::Stop(absl::Status reason) {
  loop_.Post([this, reason = std::move(reason)] {
    if (stop_reason_) return;
    stop_reason_ = reason;
    core_.keeper().Shutdown();
    if (options_.hooks.on_stopping) options_.hooks.on_stopping();
    closer_ = std::jthread([this] {
      if (clients_) clients_->Shutdown();
      workers_->Shutdown();
      // Posted, so that it comes after the writes that carry the errors to HTTP clients.
      loop_.Post([this] { loop_.Stop(); });
    });
  });
}

}  // namespace conclave::coordinator
