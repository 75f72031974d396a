#include "cli/commands/open_model.h"

#include <spdlog/spdlog.h>

#include "base/file.h"
#include "base/status.h"
#include "cli/console/progress_bar.h"
#include "cli/flags/speculative_config.h"
#include "conclave/control/control.pb.h"

namespace conclave::cli {
namespace {

absl::StatusOr<std::optional<std::string>> ReadChatTemplate(
    const std::optional<std::string>& flag) {
  if (!flag || flag->find('{') != std::string::npos) return flag;
  absl::StatusOr<std::string> source = ReadTextStream(*flag);
  RETURN_IF_ERROR(WithContext(source.status(), "--chat-template"));
  return *std::move(source);
}

absl::StatusOr<checkpoint::LocatedModel> Locate(const ModelFlags& flags, checkpoint::Files wanted) {
  ProgressBar bar;
  return checkpoint::LocateModel(
      flags.model, flags.revision,
      [&](const checkpoint::DownloadProgress& progress) {
        bar.ShowDownload(progress.file, progress.done_bytes, progress.total_bytes);
        return true;
      },
      flags.dummy_weights ? checkpoint::Files::kAllButWeights : wanted, flags.hf_overrides);
}

}  // namespace

absl::StatusOr<checkpoint::OpenOptions> OpenOptionsFor(const ModelFlags& flags) {
  ASSIGN_OR_RETURN(const control::Speculation speculation,
                   ParseSpeculativeConfig(flags.speculative_config));
  return checkpoint::OpenOptions{
      .quantization = flags.quantization,
      .prediction_block = speculation.method() == control::Speculation::METHOD_MTP,
      .config_overrides = flags.hf_overrides};
}

absl::StatusOr<OpenedModel> OpenModel(const ModelFlags& flags, checkpoint::Files wanted) {
  frontend::ServedModel::Options options = {
      .dummy_weights = flags.dummy_weights,
      .default_chat_template_kwargs = flags.default_chat_template_kwargs,
      .tool_call_parser = flags.tool_call_parser,
      .reasoning_parser = flags.reasoning_parser,
      .reasoning_config = flags.reasoning_config,
      .sampling = {flags.generation_config, flags.override_generation_config,
                   flags.preferred_sampling_params},
      .max_logprobs = flags.max_logprobs};
  ASSIGN_OR_RETURN(options.checkpoint, OpenOptionsFor(flags));
  // A fault of the model's goes before this flag's.
  const absl::StatusOr<std::optional<std::string>> chat_template =
      ReadChatTemplate(flags.chat_template);
  options.chat_template = chat_template.value_or(std::nullopt);

  const auto open = [&](checkpoint::LocatedModel location) -> absl::StatusOr<OpenedModel> {
    options.checkpoint.headers_only = location.headers_only != nullptr;
    ASSIGN_OR_RETURN(frontend::ServedModel model,
                     frontend::ServedModel::Open(location.folder, options));
    RETURN_IF_ERROR(chat_template.status());
    // `check`, which wants no more than headers, has them in its report.
    if (wanted == checkpoint::Files::kAll && location.headers_only == nullptr) {
      for (const std::string& warning : location.warnings) spdlog::warn("{}", warning);
    }
    return OpenedModel{std::move(location), std::move(model)};
  };
  if (wanted == checkpoint::Files::kAll) {
    // The headers can rule a model out before its weights are downloaded. What keeps them alone
    // from being fetched, such as a read-only $TMPDIR, need not stop the download.
    absl::StatusOr<checkpoint::LocatedModel> headers =
        Locate(flags, checkpoint::Files::kAllButTensorData);
    if (absl::IsUnavailable(headers.status()) || absl::IsDeadlineExceeded(headers.status())) {
      return headers.status();
    }
    if (absl::IsAborted(headers.status())) {
      spdlog::warn("Downloading the weights without checking their headers first: {}",
                   Message(headers.status()));
    }
    if (headers.ok()) {
      ASSIGN_OR_RETURN(OpenedModel opened, open(*std::move(headers)));
      if (opened.location.headers_only == nullptr) return opened;
    }
  }
  ASSIGN_OR_RETURN(checkpoint::LocatedModel location, Locate(flags, wanted));
  return open(std::move(location));
}

}  // namespace conclave::cli
