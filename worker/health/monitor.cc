#include "worker/health/monitor.h"

#include <pthread.h>

#include <utility>

#include <spdlog/spdlog.h>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

using std::chrono::milliseconds;

constexpr int kBeatsPerTimeout = 5;
// Longer than the coordinator's timeout, so that a dead peer is not taken for a broken link.
constexpr int kBeatsUntilUnreachable = kBeatsPerTimeout + 3;
// /metrics is at most half a second stale.
constexpr milliseconds kLongestStatisticsPeriod{250};
// A wait for a peer must get to fail by its own deadline, and to clean up.
constexpr std::chrono::seconds kGraceAfterExchangeTimeout{60};

control::GpuActivity ToMessage(kernels::DeviceWatch::Activity activity) {
  if (activity == kernels::DeviceWatch::Activity::kIdle) return control::GPU_ACTIVITY_IDLE;
  return activity == kernels::DeviceWatch::Activity::kStuck ? control::GPU_ACTIVITY_STUCK
                                                            : control::GPU_ACTIVITY_ADVANCING;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Monitor>> Monitor::Start(const control::Welcome& welcome,
                                                        const std::string& host,
                                                        Surroundings surroundings) {
  ASSIGN_OR_RETURN(std::unique_ptr<PeerProbe> probe,
                   PeerProbe::Listen(host, kBeatsUntilUnreachable));
  return std::unique_ptr<Monitor>(new Monitor(welcome, std::move(probe), surroundings));
}

Monitor::Monitor(const control::Welcome& welcome, std::unique_ptr<PeerProbe> probe,
                 Surroundings surroundings)
    : around_(surroundings),
      beat_period_(welcome.deadlines().heartbeat_timeout_ms() / kBeatsPerTimeout),
      // A thread that waits beats only when it is nudged, so it must be allowed to miss a few.
      stalls_({.blocked =
                   std::max(milliseconds(welcome.deadlines().stall_timeout_ms()), 3 * beat_period_),
               .beatless = std::chrono::seconds(welcome.settings().exchange_timeout_seconds()) +
                           kGraceAfterExchangeTimeout + 3 * beat_period_}),
      probe_(std::move(probe)) {
  pthread_getcpuclockid(pthread_self(), &watched_clock_);
  // The peers learn this worker's address before it can be given an epoch with them.
  SendHeartbeat();
  thread_ = std::jthread([this](const std::stop_token& stop) { Run(stop); });
}

void Monitor::SetPeers(const control::Peers& peers) {
  const Lock lock(mutex_);
  probe_->SetPeers({peers.probe_addresses().begin(), peers.probe_addresses().end()});
}

void Monitor::Run(const std::stop_token& stop) {
  const int64_t ticks_per_beat =
      DivideRoundingUp(beat_period_.count(), kLongestStatisticsPeriod.count());
  std::condition_variable_any stopped;
  Lock lock(mutex_);
  for (int64_t tick = 1;; ++tick) {
    stopped.wait_for(lock, stop, beat_period_ / ticks_per_beat, [] { return false; });
    if (stop.stop_requested()) return;
    const bool beat = tick % ticks_per_beat == 0;
    if (beat) {
      if (const std::optional<std::string> stall = LookForStall()) return ReportStall(*stall);
      if (around_.inbox.closed()) around_.vitals.delayed = true;
      around_.inbox.Nudge();
      unreachable_ = probe_->Beat();
    }
    if (beat || around_.watch.tally.has_steps()) SendHeartbeat();
  }
}

std::optional<std::string> Monitor::LookForStall() {
  kernels::DeviceWatch& device = around_.watch.device;
  gpu_ = ToMessage(device.Look());
  // Whether a GPU that waits for its peers should give up is for the coordinator to say.
  const bool stuck_by_itself = gpu_ == control::GPU_ACTIVITY_STUCK && !device.waits_for_peers();
  return stalls_.Look(around_.watch.pulse, WatchedProcessorTime(), stuck_by_itself, beat_period_);
}

void Monitor::SendHeartbeat() {
  control::WorkerMessage message;
  control::Heartbeat& heartbeat = *message.mutable_heartbeat();
  heartbeat.set_probe_address(probe_->address());
  for (const std::string& address : unreachable_) heartbeat.add_unreachable(address);
  heartbeat.set_gpu(gpu_);
  *heartbeat.mutable_statistics() = around_.watch.tally.Take();
  around_.link.Send(std::move(message));
}

void Monitor::ReportStall(const std::string& reason) const {
  spdlog::critical("ending this worker: {}", reason);
  control::WorkerMessage message;
  message.mutable_failed()->set_reason(reason);
  around_.link.Send(std::move(message));
  around_.on_stall();
}

std::chrono::nanoseconds Monitor::WatchedProcessorTime() const {
  timespec time{};
  clock_gettime(watched_clock_, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

}  // namespace conclave::worker
