// The JSON that the HTTP routes answer with, other than completions.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>

#include "conclave/v1/inference.pb.h"

namespace conclave::frontend {

inline constexpr std::string_view kJsonType = "application/json";

int HttpStatusOf(const absl::Status& error);
std::string ErrorBody(int http_status, std::string_view message);
std::string ErrorBody(const absl::Status& error);
// With `param` in place of the field that the error blames.
std::string ErrorBody(const absl::Status& error, std::string_view param);

// What all of the served names have in common.
struct ModelCard {
  std::string_view root;
  int max_model_len = 0;
  int64_t created = 0;
};

std::string ModelBody(std::string_view name, const ModelCard& card);
std::string ModelsBody(const std::vector<std::string>& names, const ModelCard& card);
std::string BodyOf(const v1::Cluster& cluster);
std::string BodyOf(const v1::TokenizeReply& reply);
std::string BodyOf(const v1::DetokenizeReply& reply);
std::string BodyOf(const v1::TokenizerInfo& info);
// The object of vLLM's /render routes, for one of RenderedCall's prompts.
std::string BodyOf(const v1::GenerateRequest& rendered);

}  // namespace conclave::frontend
