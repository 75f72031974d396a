#include "cli/command_line.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <iostream>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <fmt/format.h>

#include "base/printable.h"
#include "base/status.h"
#include "base/version.h"
#include "cli/console/logging.h"
#include "cli/subcommands.h"
#include "cli/switching/config_file.h"
#include "cli/switching/rewrite.h"

namespace conclave::cli {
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
    app.set_version_flag("--version", fmt::format("conclave {}", Version()));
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

// Whether the command runs until it is stopped, and has nothing to say but its log.
bool IsService(std::string_view command) {
  return command == "serve" || command == "coordinator" || command == "worker";
}

std::string SpellSetting(const std::string& name, const std::vector<std::string>& values) {
  std::string text = "--" + name;
  for (const std::string& value : values) {
    const std::string shown = name == "api-key" ? "(hidden)" : Printable(value);
    const bool plain = !shown.empty() && shown.find(' ') == std::string::npos;
    text += plain ? " " + shown : " '" + shown + "'";
  }
  return text;
}

// The version, the flags as they were understood, and the defaults of the others.
std::vector<std::string> StartLines(const CLI::App& command, const CoordinatorFlags& flags) {
  std::vector<std::string> given;
  std::vector<std::string> defaults;
  for (const CLI::Option* option : command.get_options()) {
    if (option->get_lnames().empty()) continue;
    const std::string& name = option->get_lnames().front();
    // The first two may come from the environment.
    if (name == "api-key") {
      if (!flags.api_keys.empty()) given.push_back(SpellSetting(name, flags.api_keys));
    } else if (name == "deterministic" && flags.deterministic) {
      given.push_back(SpellSetting(name, {"true"}));
    } else if (option->count() > 0) {
      given.push_back(SpellSetting(name, option->results()));
    } else if (!option->get_default_str().empty()) {
      defaults.push_back(SpellSetting(name, {option->get_default_str()}));
    }
  }
  return {
      fmt::format("Conclave {} runs {} {}", Version(), command.get_name(), fmt::join(given, " ")),
      fmt::format("by default, {}", fmt::join(defaults, " "))};
}

// The last value of a flag in a command line that could not be read, or else empty.
std::string ValueAmong(const std::vector<std::string>& words, std::string_view flag) {
  std::string value;
  for (size_t index = 0; index < words.size(); ++index) {
    const std::string& word = words[index];
    const size_t sign = word.find('=');
    std::string name = word.substr(0, sign);
    std::ranges::replace(name, '_', '-');
    if (name != flag) continue;
    if (sign != std::string::npos) value = word.substr(sign + 1);
    if (sign == std::string::npos && index + 1 < words.size()) value = words[index + 1];
  }
  return value;
}

bool AsksForJsonLog(const std::vector<std::string>& arguments) {
  std::vector<std::string> words;
  // A pipe has been read already, and opening it again could block.
  std::error_code ignored;
  const std::string path = ValueAmong(arguments, "--config");
  if (std::filesystem::is_regular_file(path, ignored)) {
    for (const ConfigEntry& entry : ReadConfigFile(path).value_or(std::vector<ConfigEntry>())) {
      if (!entry.values.empty()) words.push_back(entry.flag + "=" + entry.values.back());
    }
  }
  words.insert(words.end(), arguments.begin(), arguments.end());
  return ValueAmong(words, "--log-format") == "json";
}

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
  if (IsService(invocation.command) && AsksForJsonLog(invocation.arguments)) {
    SetLogFormat("json");
    ReportFailure(absl::InvalidArgumentError(usage_error));
    return kUsageError;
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
  const std::string& command = invocation->command;
  // A supervisor has said all this for its workers.
  const bool announces = IsService(command) && !parser.flags.worker.supervisor_pid;
  return
      [flags = parser.flags, run = parser.run, rewritten = *std::move(rewritten), command,
       start_lines = announces ? StartLines(*app.get_subcommand(command), parser.flags.coordinator)
                               : std::vector<std::string>()] {
        SetLogFormat(command == "worker" ? flags.worker.log_format : flags.coordinator.log_format);
        if (IsService(command)) LogStandardOutput();
        for (const std::string& line : start_lines) LogInformation(line);
        SetVariables(rewritten);
        for (const std::string& notice : rewritten.notices) LogNotice(notice);
        return run(flags);
      };
}

}  // namespace conclave::cli
