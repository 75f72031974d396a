#include "coordinator/served_model.h"

#include <set>

#include "base/status.h"
#include "checkpoint/config.h"
#include "coordinator/json_field.h"
#include "text/built_in_chat.h"

namespace conclave {
namespace {

// The configs and the tokenizer often disagree, and a missed end token lets the model run on.
std::vector<int32_t> AllEndTokens(const ServedModel& model) {
  const std::vector<int32_t>& configured = model.checkpoint->generation_defaults().end_tokens;
  std::set<int32_t> tokens(configured.begin(), configured.end());
  if (const auto token = model.SpecialToken("eos_token")) tokens.insert(*token);
  return {tokens.lower_bound(0), tokens.lower_bound(model.vocabulary_size())};
}

absl::Status ReadLabels(const std::filesystem::path& folder, ServedModel& model) {
  Findings reported_by_checkpoint;
  ASSIGN_OR_RETURN(const Config config,
                   Config::Read(folder / "config.json", reported_by_checkpoint));
  model.model_type = config.Text("model_type").value_or("");
  model.architectures = config.Texts("architectures");
  return absl::OkStatus();
}

absl::Status ChooseChatTemplate(const std::filesystem::path& folder,
                                const ServedModel::Options& options, ServedModel& model) {
  std::optional<std::string>& source = model.chat_template_source;
  source = options.chat_template ? options.chat_template : model.tokenizer_settings.chat_template;
  model.chat_template = source ? ChatTemplate::Compile(*source) : FindBuiltInChat(folder);
  if (model.chat_template.ok()) return absl::OkStatus();
  if (options.chat_template) return WithContext(model.chat_template.status(), "--chat-template");
  model.chat_template = FailedPrecondition(
      "chat needs --chat-template, since the checkpoint's template cannot be used: {}",
      Message(model.chat_template.status()));
  model.notices.emplace_back(Message(model.chat_template.status()));
  return absl::OkStatus();
}

absl::Status SetUpChat(const std::filesystem::path& folder, const ServedModel::Options& options,
                       ServedModel& model) {
  RETURN_IF_ERROR(ChooseChatTemplate(folder, options, model));
  model.default_template_variables = options.default_chat_template_kwargs;
  if (!model.default_template_variables.empty()) {
    RETURN_IF_ERROR(
        WithContext(JsonField::Read(model.default_template_variables, [](const JsonField&) {}),
                    "--default-chat-template-kwargs"));
  }
  ASSIGN_OR_RETURN(
      model.output_format,
      ChooseOutputFormat(
          {.tool_call = options.tool_call_parser, .reasoning = options.reasoning_parser},
          model.chat_template.ok() ? (*model.chat_template)->markup() : std::string_view()));
  model.marker_tokens = MarkerTokens(model.output_format, *model.tokenizer);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ServedModel> ServedModel::Open(const std::filesystem::path& folder,
                                              const Options& options) {
  ServedModel model;
  ASSIGN_OR_RETURN(model.checkpoint, options.dummy_weights
                                         ? Checkpoint::OpenDummy(folder, options.checkpoint)
                                         : Checkpoint::Open(folder, options.checkpoint));
  model.description = model.checkpoint->model();
  ASSIGN_OR_RETURN(model.tokenizer, Tokenizer::Load(folder / "tokenizer.json"));
  ASSIGN_OR_RETURN(model.tokenizer_settings, ReadTokenizerSettings(folder));
  model.end_tokens = AllEndTokens(model);
  model.notices = model.checkpoint->notices();
  if (const int rows = model.vocabulary_size(); model.tokenizer->size() > rows) {
    model.notices.push_back(
        fmt::format("tokenizer.json has {} tokens and the model only {}, so prompts with the "
                    "others are refused; "
                    "check that it belongs to these weights",
                    model.tokenizer->size(), rows));
  }
  RETURN_IF_ERROR(ReadLabels(folder, model));
  ASSIGN_OR_RETURN(model.defaults,
                   ReadSamplingDefaults(folder, model.vocabulary_size(), options.generation_config,
                                        options.override_generation_config));
  RETURN_IF_ERROR(SetUpChat(folder, options, model));
  return model;
}

std::optional<int32_t> ServedModel::SpecialToken(const std::string& name) const {
  const auto spelling = tokenizer_settings.special_tokens.find(name);
  if (spelling == tokenizer_settings.special_tokens.end()) return std::nullopt;
  return tokenizer->FindToken(spelling->second);
}

}  // namespace conclave
