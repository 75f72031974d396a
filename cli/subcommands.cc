#include "cli/subcommands.h"

#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

namespace conclave::cli {

void AddCommands(CLI::App& app, AllFlags& flags, Runner& chosen) {
  const auto add = [&](const char* name, const char* help, Runner run) {
    return app.add_subcommand(name, help)->final_callback([&chosen, run] { chosen = run; });
  };
  CLI::App& serve = *add("serve", "Serve a model on this machine",
                         [](const AllFlags& all) { return RunServe(all.coordinator, all.device); });
  AddServingFlags(serve, flags.coordinator);
  AddListenerFlags(serve, flags.coordinator);
  AddDeviceFlags(serve, flags.device);
  serve.footer("vLLM's and SGLang's flags are taken too, such as --tensor-parallel-size and --tp.");

  CLI::App& coordinator = *add("coordinator", "Serve a model with workers that join from anywhere",
                               [](const AllFlags& all) { return RunCoordinator(all.coordinator); });
  AddServingFlags(coordinator, flags.coordinator);
  AddListenerFlags(coordinator, flags.coordinator);
  AddControlFlags(coordinator, flags.coordinator);

  CLI::App& check = *add("check", "Say whether a checkpoint can be loaded, and if not, why",
                         [](const AllFlags& all) { return RunCheck(all.coordinator, all.check); });
  AddCheckFlags(check, flags.check);
  AddServingFlags(check, flags.coordinator);
  check.footer("The other flags of serve and coordinator are accepted, and change nothing.");
  check.option_defaults()->group("");
  AddListenerFlags(check, flags.coordinator);
  AddControlFlags(check, flags.coordinator);
  AddDeviceFlags(check, flags.device);

  AddWorkerFlags(*add("worker", "Join a coordinator as one of its ranks",
                      [](const AllFlags& all) { return RunWorkerCommand(all.worker); }),
                 flags.worker);
  AddChatFlags(*add("chat", "Talk to a running server",
                    [](const AllFlags& all) { return RunChat(all.chat); }),
               flags.chat);
  AddClientFlags(*add("status", "Show the ranks of a running server",
                      [](const AllFlags& all) { return RunStatus(all.chat.client); }),
                 flags.chat.client);

  AddBenchFlags(*add("bench", "Measure an OpenAI-compatible server under load",
                     [](const AllFlags& all) { return RunBench(all.bench); }),
                flags.bench);
}

}  // namespace conclave::cli
