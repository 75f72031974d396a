#include "cli/flags/worker_flags.h"

#include "cli/flags/flag_kinds.h"

namespace conclave::cli {

void AddWorkerFlags(CLI::App& app, WorkerFlags& flags) {
  app.add_option("--coordinator", flags.coordinator, "HOST:PORT of its --control-port")
      ->required()
      ->check(CheckHostAndPort);
  app.add_option("--advertise-address", flags.advertise_address,
                 "Where other ranks reach this one; by default, as the coordinator does");
  app.add_option("--model", flags.model, "The checkpoint here, if its path differs");
  AddCount(app, "--local-ranks", flags.local_ranks, kMaxRanks, "Start and restart this many");
  AddDeviceFlags(app, flags.device);
  CLI::Option* const certificate = AddSecurityFlags(app, flags.security);
  app.add_option("--control-tls-server-name", flags.security.tls_server_name,
                 "The name in the coordinator's certificate, if it is not the one dialled")
      ->needs(certificate);
  app.add_option("--health-host", flags.health_host, "The address for probes")
      ->capture_default_str();
  app.add_option("--health-port", flags.health_port, "Answer /live, /started and /health here")
      ->check(CLI::Range(0, 65535).description(""));
  AddLogFormat(app, flags.log_format);
  // An empty group hides a flag.
  app.add_option("--preferred-rank", flags.preferred_rank)->group("");
  app.add_option("--local-index", flags.local_index)->check(CLI::Range(0, kMaxRanks))->group("");
  AddCount(app, "--ranks-on-machine", flags.ranks_on_machine, kMaxRanks, "")->group("");
  app.add_option("--supervisor-pid", flags.supervisor_pid)->group("");
}

}  // namespace conclave::cli
