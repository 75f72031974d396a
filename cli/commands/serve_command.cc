// `coordinator`, and `serve`, which is a coordinator with a supervisor for its workers.

#include <atomic>
#include <memory>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/printable.h"
#include "base/status.h"
#include "cli/commands/commands.h"
#include "cli/commands/engine_settings.h"
#include "cli/commands/open_model.h"
#include "cli/flags/credentials.h"
#include "cli/flags/kv_events_config.h"
#include "cli/process/supervisor.h"
#include "coordinator/coordinator.h"
#include "worker/backend/backend.h"

namespace conclave::cli {
namespace {

constexpr const char* kLoopback = "127.0.0.1";

absl::StatusOr<control::EngineSettings> SettingsFor(const CoordinatorFlags& flags,
                                                    const OpenedModel& opened) {
  ASSIGN_OR_RETURN(control::EngineSettings settings,
                   EngineSettingsFor(flags, opened.model.description));
  for (const std::string& notice : SettingsNotices(flags, opened.model.description, settings)) {
    spdlog::warn("{}", notice);
  }
  const bool from_hub = !opened.location.commit.empty();
  settings.set_model(from_hub ? flags.model.model : opened.location.folder.string());
  settings.set_revision(opened.location.commit);
  settings.set_checkpoint_fingerprint(opened.model.checkpoint->fingerprint());
  return settings;
}

const std::string& HttpHost(const CoordinatorFlags& flags) {
  return flags.http_host.empty() ? flags.host : flags.http_host;
}

absl::StatusOr<net::ListenerOptions> FrontFor(const CoordinatorFlags& flags) {
  net::ListenerOptions front = {
      .allowed_origins = flags.allowed_origins,
      .only_for_this_machine = flags.api_keys.empty() && IsLoopback(HttpHost(flags)),
      .client_timeout = std::chrono::seconds(flags.client_timeout_seconds)};
  // A page that has a key was given it.
  if (!front.allowed_origins && !flags.api_keys.empty()) front.allowed_origins.emplace(1, "*");
  if (flags.ssl.certificate.empty()) return front;
  ASSIGN_OR_RETURN(TlsIdentity identity, ReadSslFiles(flags.ssl));
  front.tls = {
      .identity = std::move(identity),
      .client_certificate = static_cast<net::ListenerTls::ClientCertificate>(flags.ssl_cert_reqs)};
  return front;
}

absl::StatusOr<std::unique_ptr<coordinator::Coordinator>> Listen(
    const CoordinatorFlags& flags, net::Endpoint control, ControlCredentials credentials,
    coordinator::CoordinatorHooks hooks) {
  ASSIGN_OR_RETURN(net::ListenerOptions front, FrontFor(flags));
  ASSIGN_OR_RETURN(OpenedModel opened, OpenModel(flags.model));
  for (const std::string& warning : opened.model.checkpoint->warnings()) {
    spdlog::warn("{}", warning);
  }
  for (const std::string& notice : opened.model.notices) spdlog::warn("{}", notice);
  coordinator::CoordinatorOptions options{
      .front_end = {.http = {HttpHost(flags), flags.port},
                    .grpc = {flags.host, flags.grpc_port, flags.disable_grpc},
                    .ports = std::move(front),
                    .model_names = flags.served_model_names,
                    .api_keys = flags.api_keys,
                    .recovery_timeout = std::chrono::seconds(flags.recovery_timeout_seconds),
                    .max_queued_requests = flags.max_queued_requests,
                    .request_memory_bytes = static_cast<size_t>(flags.request_memory_mib) << 20,
                    .log_requests = flags.log_requests,
                    .log_stats = !flags.disable_log_stats,
                    .kv_events = *ParseKvEventsConfig(flags.kv_events_config)},
      .control = std::move(control),
      .control_credentials = std::move(credentials),
      .rank_count = flags.data_parallel_size,
      .hooks = std::move(hooks)};
  options.deadlines.set_heartbeat_timeout_ms(1000 * flags.heartbeat_timeout_seconds);
  options.deadlines.set_stall_timeout_ms(1000 * flags.stall_timeout_seconds);
  options.deadlines.set_drain_timeout_ms(1000 * flags.drain_timeout_seconds);
  std::vector<std::string>& names = options.front_end.model_names;
  if (names.empty()) names = {flags.model.model};
  // Protobuf strings and Prometheus labels must be UTF-8, and a path need not be.
  for (std::string& name : names) name = text::ToValidUtf8(name);
  ASSIGN_OR_RETURN(options.engine, SettingsFor(flags, opened));
  return coordinator::Coordinator::Listen(std::move(options), std::move(opened.model));
}

}  // namespace

absl::Status RunCoordinator(const CoordinatorFlags& flags) {
  const std::string& host = flags.control_host.empty() ? flags.host : flags.control_host;
  ASSIGN_OR_RETURN(ControlCredentials credentials, ReadCredentials(flags.security));
  if (credentials.token.empty() && !credentials.tls && !flags.allow_unauthenticated_workers &&
      !IsLoopback(host)) {
    return FailedPrecondition(
        "anyone who reaches {} could join as a worker and read prompts; set {} or "
        "--cluster-token-file, or the --control-tls flags, or else --allow-unauthenticated-workers",
        Printable(host), kTokenVariable);
  }
  ASSIGN_OR_RETURN(const std::unique_ptr<coordinator::Coordinator> coordinator,
                   Listen(flags, {host, flags.control_port}, std::move(credentials), {}));
  spdlog::info("waiting for {} workers on {}", flags.data_parallel_size,
               Printable(coordinator->options().control.ToString()));
  return coordinator->Run();
}

absl::Status RunServe(const CoordinatorFlags& flags, const DeviceFlags& device) {
  // Before a download, and once for all ranks.
  DeviceFlags resolved = device;
  ASSIGN_OR_RETURN(resolved.device, worker::ResolveDevice(device.device));

  ASSIGN_OR_RETURN(const std::unique_ptr<VitalsBoard> board,
                   VitalsBoard::Create(flags.data_parallel_size));
  // Other users of the machine can reach the loopback address too.
  const std::string token = NewClusterToken();
  std::atomic<bool> started = false;
  std::unique_ptr<coordinator::Coordinator> coordinator;
  std::optional<Supervisor> supervisor;
  const coordinator::CoordinatorHooks hooks{
      .on_started = [&] { started = true; },
      .on_worker_lost = [&](int pid) { supervisor->KillLost(pid); },
      .on_start_failure = [&](const absl::Status& reason) { coordinator->Stop(reason); },
      .on_stopping = [&] { supervisor->Stop(); }};
  ASSIGN_OR_RETURN(coordinator, Listen(flags, {kLoopback, 0}, {.token = token}, hooks));

  const WorkerFlags workers{.coordinator = coordinator->options().control.ToString(),
                            .advertise_address = kLoopback,
                            .device = resolved,
                            .log_format = flags.log_format};
  supervisor.emplace(workers, token, *board, /*pin_ranks=*/true, [&](const WorkerExit& exit) {
    if (started) {
      const LogScope scope({.rank = exit.index});
      spdlog::warn("rank {} {}; starting it again", exit.index, exit.description);
      return true;
    }
    // If the worker gave a reason, that has already stopped the coordinator.
    coordinator->Stop(
        FailedPrecondition("rank {} {} during start-up", exit.index, exit.description));
    return false;
  });
  return coordinator->Run();
}

}  // namespace conclave::cli
