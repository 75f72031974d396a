// `check`: all that `serve` does before it reads a weight or touches a device.

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <iterator>
#include <optional>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/weight_files.h"
#include "cli/check/check_report.h"
#include "cli/check/device_fit.h"
#include "cli/commands/commands.h"
#include "cli/commands/engine_settings.h"
#include "cli/commands/open_model.h"
#include "worker/weights/host_tables.h"

namespace conclave::cli {
namespace {

namespace fs = std::filesystem;

// The folder to plan from, if MODEL is a config.json or a folder with little more. One that has a
// tokenizer, an index or any weights is meant to be served, so what it lacks is a fault.
std::optional<fs::path> ConfigAlone(const fs::path& model) {
  std::error_code error;
  if (model.filename() == "config.json" && fs::is_regular_file(model, error)) {
    return fs::absolute(model, error).parent_path();
  }
  const checkpoint::FileNames names =
      checkpoint::ListFolder(model).value_or(checkpoint::FileNames());
  const auto belongs_to_a_checkpoint = [](const std::string& name) {
    return name == "tokenizer.json" || name == "tiktoken.model" ||
           std::ranges::any_of(
               std::array{".safetensors", ".index.json", ".bin", ".pt", ".pth", ".gguf"},
               [&](const char* ending) { return name.ends_with(ending); });
  };
  if (!names.contains("config.json") || std::ranges::any_of(names, belongs_to_a_checkpoint)) {
    return std::nullopt;
  }
  return model;
}

absl::StatusOr<OpenedModel> Open(const ModelFlags& flags, CheckReport& report) {
  OpenedModel opened;
  if (const std::optional<fs::path> folder = ConfigAlone(flags.model)) {
    report.from_config_alone = true;
    ASSIGN_OR_RETURN(const checkpoint::OpenOptions options, OpenOptionsFor(flags));
    ASSIGN_OR_RETURN(opened.model.checkpoint,
                     flags.dummy_weights ? checkpoint::Checkpoint::OpenDummy(*folder, options)
                                         : checkpoint::Checkpoint::OpenConfig(*folder, options));
    opened.model.notices = opened.model.checkpoint->notices();
    return opened;
  }
  if (std::error_code error;
      flags.model.ends_with(".json") && fs::is_regular_file(flags.model, error)) {
    return InvalidArgument(
        "expected a model's folder or its config.json, found {}. A config must have that name",
        Printable(flags.model));
  }
  return OpenModel(flags, checkpoint::Files::kAllButTensorData);
}

// Fills in as much of `report` as it gets to.
absl::Status Check(const CoordinatorFlags& flags, const CheckFlags& own, CheckReport& report) {
  ASSIGN_OR_RETURN(const OpenedModel opened, Open(flags.model, report));
  const checkpoint::Checkpoint& checkpoint = *opened.model.checkpoint;
  report.commit = opened.location.commit;
  report.description = checkpoint.model();
  report.formats = checkpoint.formats();
  report.diagnosis = {.warnings = opened.location.warnings, .notices = opened.model.notices};
  std::ranges::copy(checkpoint.warnings(), std::back_inserter(report.diagnosis.warnings));
  if (checkpoint.model().engram_ids > 0)
    RETURN_IF_ERROR(worker::ReadEngramIds(checkpoint).status());

  ASSIGN_OR_RETURN(const control::EngineSettings settings,
                   EngineSettingsFor(flags, checkpoint.model()));
  std::ranges::copy(SettingsNotices(flags, checkpoint.model(), settings),
                    std::back_inserter(report.diagnosis.notices));
  WeighRanks(checkpoint, flags, settings, own, report);
  const DeviceFit& fit = report.devices.front();
  if (own.gpu.empty() || !fit.obstacle) return absl::OkStatus();
  return ResourceExhausted("the model does not fit on {}: {}", fit.device, *fit.obstacle);
}

void Print(const CheckReport& report, const CheckFlags& flags) {
  fmt::print("{}", flags.json ? ReportAsJson(report) : ReportAsText(report));
  std::fflush(stdout);  // so that in a log the error comes last
}

}  // namespace

absl::Status RunCheck(const CoordinatorFlags& serving, const CheckFlags& flags) {
  CheckReport report = {.model = serving.model.model};
  absl::Status verdict = Check(serving, flags, report);
  if (!report.description) {
    report.diagnosis = Diagnose(verdict);
  } else if (!verdict.ok()) {
    report.diagnosis.faults.emplace_back(Message(verdict));
  }
  Print(report, flags);
  return verdict;
}

absl::Status ReportModelBeforeFlags(const ModelFlags& model, const CheckFlags& flags,
                                    const std::string& usage_error) {
  // On a command line that is wrong anyway, a model that cannot be found may be a stray word.
  std::error_code error;
  const bool is_local = fs::exists(model.model, error);
  if (!is_local && model.model.find('/') == std::string::npos) return absl::OkStatus();
  CheckReport report = {.model = model.model};
  const absl::Status verdict = Open(model, report).status();
  if (verdict.ok() || !(is_local || absl::IsInvalidArgument(verdict))) return absl::OkStatus();

  report.diagnosis = Diagnose(verdict);
  report.diagnosis.faults.push_back(usage_error);
  Print(report, flags);
  return InvalidArgument("{}\nThe flags are wrong too: {}", Message(verdict), usage_error);
}

}  // namespace conclave::cli
