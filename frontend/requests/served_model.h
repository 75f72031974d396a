// What the coordinator knows of the model: everything but its weights.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "frontend/chat/chat_format.h"
#include "frontend/requests/sampling_defaults.h"
#include "text/parsers/output_format.h"
#include "text/tokenizer.h"
#include "text/tokenizer_settings.h"

namespace conclave::frontend {

// Immutable once opened, so any thread may read it.
struct ServedModel {
  struct Options {
    checkpoint::OpenOptions checkpoint;
    bool dummy_weights = false;
    std::optional<std::string> chat_template;  // a source that replaces the checkpoint's own
    // A JSON object of template variables, which a request's own override. May be empty.
    std::string default_chat_template_kwargs;
    // Empty, they are chosen from the checkpoint.
    std::string tool_call_parser;
    std::string reasoning_parser;
    std::string reasoning_config;  // vLLM's JSON object, or empty
    SamplingSources sampling;
    int max_logprobs = -1;  // or as many as workers can give, which is also the most that counts
  };

  // The preflight of `check` and of `serve`.
  static absl::StatusOr<ServedModel> Open(const std::filesystem::path& folder,
                                          const Options& options);

  int32_t vocabulary_size() const { return description.vocabulary_size; }
  // Looks up "bos_token" or the like.
  std::optional<int32_t> SpecialToken(const std::string& name) const;

  // For the preflight. A coordinator lets go of it, with its open files and a kilobyte a tensor.
  std::unique_ptr<checkpoint::Checkpoint> checkpoint;
  model::ModelDescription description;
  // These two are as config.json has them.
  std::string model_type;
  std::vector<std::string> architectures;
  SamplingDefaults defaults;
  int max_logprobs = 0;
  std::unique_ptr<text::Tokenizer> tokenizer;
  text::TokenizerSettings tokenizer_settings;
  // For chats without tools and with them. If one is an error, those chats are refused with it.
  absl::StatusOr<ChatFormat> chat_format;
  absl::StatusOr<ChatFormat> tool_chat_format;
  std::shared_ptr<const OrderedJson> template_variables;  // which a request's own override
  text::OutputFormat output_format;
  std::vector<int32_t> marker_tokens;  // see MarkerTokens
  std::vector<int32_t> end_tokens;
  std::vector<std::string> notices;  // one line each
};

}  // namespace conclave::frontend
