#include "cli/command_line.h"

#include <cstdlib>
#include <iostream>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/status.h"
#include "cli/flags.h"
#include "cli/logging.h"
#include "cli/switching/rewrite.h"

namespace conclave {
namespace {

constexpr int kUsageError = 2;

std::vector<OwnFlag> FlagsOf(const CLI::App& command) {
  std::vector<OwnFlag> flags;
  for (const CLI::Option* option : command.get_options()) {
    OwnFlag& flag = flags.emplace_back();
    for (const std::string& name : option->get_lnames()) flag.names.push_back("--" + name);
    for (const std::string& name : option->get_snames()) flag.names.push_back("-" + name);
    if (option->get_items_expected_max() == 0) continue;
    const bool is_list = option->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
    flag.arity = is_list ? Arity::kList : Arity::kOne;
  }
  return flags;
}

// One reading of a command line.
struct Parser {
  Parser() {
    app.set_version_flag("--version", "conclave " CONCLAVE_VERSION);
    app.require_subcommand(0, 1);
    app.get_formatter()->column_width(40);
    AddCommands(app, flags, run);
  }

  std::vector<OwnFlag> FlagsFor(const Invocation& invocation) const {
    return FlagsOf(*app.get_subcommand(invocation.command));
  }

  // Throws CLI::ParseError.
  void Parse(const Rewritten& rewritten) {
    // CLI11 takes them backwards.
    app.parse(std::vector(rewritten.arguments.rbegin(), rewritten.arguments.rend()));
  }

  CLI::App app{"Conclave serves mixture-of-experts language models.", "conclave"};
  AllFlags flags;
  Runner run = nullptr;
};

void SetVariables(const Rewritten& rewritten) {
  for (const auto& [name, value] : rewritten.variables) setenv(name.c_str(), value.c_str(), 1);
}

absl::Status ModelFaultsBefore(const std::string& usage_error, const Invocation& invocation) {
  Parser parser;
  const absl::StatusOr<Rewritten> kept =
      RewriteModelArguments(invocation, parser.FlagsFor(invocation));
  if (!kept.ok()) return absl::OkStatus();
  try {
    parser.Parse(*kept);
  } catch (const CLI::ParseError&) {
    return absl::OkStatus();
  }
  SetLogFormat("text");
  SetVariables(*kept);
  return ReportModelBeforeFlags(parser.flags.coordinator.model, parser.flags.check, usage_error);
}

std::variant<Command, int> Refuse(const std::string& usage_error, const Invocation& invocation) {
  if (invocation.command == "check") {
    const absl::Status faults = ModelFaultsBefore(usage_error, invocation);
    if (!faults.ok()) return [faults] { return absl::Status(faults); };
  }
  std::cerr << usage_error << "\nRun with --help for more information.\n";
  return kUsageError;
}

}  // namespace

std::variant<Command, int> ParseCommandLine(std::vector<std::string> words) {
  Parser parser;
  CLI::App& app = parser.app;
  std::vector<std::string> commands;
  for (const CLI::App* command : app.get_subcommands({})) commands.push_back(command->get_name());
  const absl::StatusOr<Invocation> invocation = ReadInvocation(std::move(words), commands);
  if (!invocation.ok()) return Refuse(std::string(Message(invocation.status())), {});

  absl::StatusOr<Rewritten> rewritten =
      invocation->command.empty() ? Rewritten{.arguments = invocation->arguments}
                                  : RewriteArguments(*invocation, parser.FlagsFor(*invocation));
  if (!rewritten.ok()) return Refuse(std::string(Message(rewritten.status())), *invocation);
  try {
    parser.Parse(*rewritten);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    return Refuse(error.what(), *invocation);
  }
  if (parser.run == nullptr) {
    std::cerr << app.help();
    return kUsageError;
  }
  parser.flags.check.layout_resets = rewritten->layout_resets;
  return [flags = parser.flags, run = parser.run, rewritten = *std::move(rewritten),
          is_worker = app.got_subcommand("worker")] {
    SetLogFormat(is_worker ? flags.worker.log_format : flags.coordinator.log_format);
    SetVariables(rewritten);
    for (const std::string& notice : rewritten.notices) LogNotice(notice);
    return run(flags);
  };
}

}  // namespace conclave
