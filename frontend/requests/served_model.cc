#include "frontend/requests/served_model.h"

#include <algorithm>
#include <map>
#include <set>

#include <nlohmann/json.hpp>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/config_file.h"
#include "conclave/control/control.pb.h"
#include "frontend/api/json_field.h"
#include "text/parsers/lookahead.h"

namespace conclave::frontend {
namespace {

// The configs and the tokenizer often disagree, and a missed end token lets the model run on.
std::vector<int32_t> AllEndTokens(const ServedModel& model) {
  const std::vector<int32_t> configured = model.checkpoint->end_tokens();
  std::set<int32_t> tokens(configured.begin(), configured.end());
  tokens.insert(model.defaults.end_tokens.begin(), model.defaults.end_tokens.end());
  if (const auto token = model.SpecialToken("eos_token")) tokens.insert(*token);
  for (const std::string_view spelling : model.output_format.end_tokens) {
    if (const auto token = model.tokenizer->FindToken(spelling)) tokens.insert(*token);
  }
  return {tokens.lower_bound(0), tokens.lower_bound(model.vocabulary_size())};
}

absl::Status ReadLabels(const std::filesystem::path& folder, std::string_view overrides,
                        ServedModel& model) {
  Findings reported_by_checkpoint;
  ASSIGN_OR_RETURN(const model::Config config,
                   checkpoint::ReadModelConfig(folder, overrides, reported_by_checkpoint));
  model.model_type = config.Text("model_type").value_or("");
  model.architectures = config.Texts("architectures");
  return absl::OkStatus();
}

absl::Status SetTemplateVariables(const ServedModel::Options& options, ServedModel& model) {
  OrderedJson variables = {
      {"tools", nullptr}, {"documents", nullptr}, {"add_generation_prompt", true}};
  for (const auto& [name, spelling] : model.tokenizer_settings.special_tokens) {
    variables[name] = spelling;
  }
  if (!options.default_chat_template_kwargs.empty()) {
    ASSIGN_OR_RETURN(
        const OrderedJson given,
        ParseObjectField("--default-chat-template-kwargs", options.default_chat_template_kwargs));
    variables.update(given);
  }
  model.template_variables = std::make_shared<const OrderedJson>(std::move(variables));
  return absl::OkStatus();
}

absl::StatusOr<ChatFormat> DefaultChatFormat(const std::filesystem::path& folder,
                                             const ServedModel& model) {
  const auto& templates = model.tokenizer_settings.chat_templates;
  if (templates.empty())
    return ChatFormat::BuiltIn(model.description.family, folder, *model.template_variables);
  if (templates.contains("default"))
    return ChatFormat::Compile(templates.at("default"), *model.template_variables);
  return NotFound("it has some, such as `{}`, but none named `default`",
                  Printable(templates.begin()->first));
}

// A checkpoint's own template is not needed for completions, so its faults stop only chats.
absl::StatusOr<ChatFormat> Noting(absl::StatusOr<ChatFormat> format, std::string_view chats,
                                  ServedModel& model) {
  if (format.ok()) return format;
  model.notices.push_back(
      fmt::format("{} needs --chat-template, since the checkpoint's template cannot be used: {}",
                  chats, Message(format.status())));
  return absl::FailedPreconditionError(model.notices.back());
}

// As in transformers, a chat with tools gets the template named tool_use, if there is one.
absl::Status ChooseChatFormats(const std::filesystem::path& folder,
                               const ServedModel::Options& options, ServedModel& model) {
  const auto& templates = model.tokenizer_settings.chat_templates;
  if (options.chat_template) {
    model.chat_format = ChatFormat::Compile(*options.chat_template, *model.template_variables);
    RETURN_IF_ERROR(WithContext(model.chat_format.status(), "--chat-template"));
  } else {
    model.chat_format = Noting(DefaultChatFormat(folder, model), "chat", model);
  }
  model.tool_chat_format =
      options.chat_template || !templates.contains("tool_use")
          ? model.chat_format
          : Noting(ChatFormat::Compile(templates.at("tool_use"), *model.template_variables),
                   "chat with tools", model);
  return absl::OkStatus();
}

// As in vLLM, --reasoning-parser goes before the config's own.
absl::StatusOr<text::ParserNames> ReadParserNames(const ServedModel::Options& options) {
  text::ParserNames names = {.tool_call = options.tool_call_parser};
  const std::map<std::string, std::string*> members = {
      {"reasoning_parser", &names.reasoning},
      {"reasoning_start_str", &names.reasoning_begin},
      {"reasoning_end_str", &names.reasoning_end}};
  ASSIGN_OR_RETURN(
      const OrderedJson config,
      ParseObjectField("--reasoning-config",
                       options.reasoning_config.empty() ? "{}" : options.reasoning_config));
  for (const auto& [key, value] : config.items()) {
    if (!members.contains(key) || !value.is_string()) {
      return InvalidArgument(
          "--reasoning-config: expected strings named reasoning_parser, reasoning_start_str or "
          "reasoning_end_str, found \"{}\": {}",
          Printable(key, 60), Printable(value.dump(), 60));
    }
    *members.at(key) = value.get<std::string>();
  }
  if (!options.reasoning_parser.empty()) names.reasoning = options.reasoning_parser;
  return names;
}

absl::Status SetUpChat(const std::filesystem::path& folder, const ServedModel::Options& options,
                       ServedModel& model) {
  RETURN_IF_ERROR(SetTemplateVariables(options, model));
  RETURN_IF_ERROR(ChooseChatFormats(folder, options, model));
  std::string markup;
  for (const auto* format : {&model.chat_format, &model.tool_chat_format}) {
    if (format->ok()) markup += (*format)->chat_template->markup();
  }
  ASSIGN_OR_RETURN(const text::ParserNames names, ReadParserNames(options));
  ASSIGN_OR_RETURN(model.output_format, text::ChooseOutputFormat(names, markup));
  model.marker_tokens = text::MarkerTokens(model.output_format, *model.tokenizer);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ServedModel> ServedModel::Open(const std::filesystem::path& folder,
                                              const Options& options) {
  ServedModel model;
  ASSIGN_OR_RETURN(model.checkpoint,
                   options.dummy_weights
                       ? checkpoint::Checkpoint::OpenDummy(folder, options.checkpoint)
                       : checkpoint::Checkpoint::Open(folder, options.checkpoint));
  model.description = model.checkpoint->model();
  ASSIGN_OR_RETURN(model.tokenizer, text::Tokenizer::Load(folder / "tokenizer.json"));
  ASSIGN_OR_RETURN(model.tokenizer_settings, text::ReadTokenizerSettings(folder));
  model.notices = model.checkpoint->notices();
  if (const int rows = model.vocabulary_size(); model.tokenizer->size() > rows) {
    model.notices.push_back(
        fmt::format("the tokenizer has {} tokens and the model only {}, so prompts with the "
                    "others are refused; "
                    "check that it belongs to these weights",
                    model.tokenizer->size(), rows));
  }
  RETURN_IF_ERROR(ReadLabels(folder, options.checkpoint.config_overrides, model));
  ASSIGN_OR_RETURN(model.defaults, ReadSamplingDefaults(folder, model.vocabulary_size(),
                                                        options.sampling, model.notices));
  model.max_logprobs = std::min<int>(control::LIMIT_TOP_LOGPROBS, model.vocabulary_size());
  if (options.max_logprobs >= 0)
    model.max_logprobs = std::min(model.max_logprobs, options.max_logprobs);
  RETURN_IF_ERROR(SetUpChat(folder, options, model));
  model.end_tokens = AllEndTokens(model);
  return model;
}

std::optional<int32_t> ServedModel::SpecialToken(const std::string& name) const {
  const auto spelling = tokenizer_settings.special_tokens.find(name);
  if (spelling == tokenizer_settings.special_tokens.end()) return std::nullopt;
  return tokenizer->FindToken(spelling->second);
}

}  // namespace conclave::frontend
