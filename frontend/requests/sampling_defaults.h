// What a request's unset sampling fields stand for.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

class JsonField;

// A later one overrides an earlier one.
struct SamplingSources {
  // "auto" for the checkpoint's generation_config.json, "vllm" for none, or another file's folder.
  std::string generation_config = "auto";
  // These two are JSON objects of that file's keys, or empty.
  std::string override_generation_config;
  std::string preferred_sampling_params;
};

struct SamplingDefaults {
  // Of what ReadDistribution reads and max_tokens, those with a default.
  v1::Sampling sampling;
  // As in vLLM, a max_new_tokens that the operator chose also caps what a request asks for.
  // SGLang's preferred one does not.
  std::optional<int32_t> max_tokens_cap;
  std::vector<int32_t> end_tokens;  // besides the checkpoint's own
};

// Reads the fields that a request and a generation config share.
void ReadDistribution(const JsonField& object, v1::Sampling& sampling);

// `folder` holds the checkpoint. A key that asks for what is not implemented is refused in a flag,
// and in a file is named in `notices`.
absl::StatusOr<SamplingDefaults> ReadSamplingDefaults(const std::filesystem::path& folder,
                                                      int vocabulary_size,
                                                      const SamplingSources& sources,
                                                      std::vector<std::string>& notices);

}  // namespace conclave::frontend
