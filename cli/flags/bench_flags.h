// The flags of `bench`.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/shared_flags.h"

namespace conclave::cli {

// docs/flags.md describes these.
struct BenchFlags {
  std::string base_url;  // if empty, it is made of the next two
  std::string host = "127.0.0.1";
  int port = 8000;
  std::string backend = "openai";
  std::string endpoint;  // if empty, the backend's
  std::string model;
  std::string served_model_name;
  std::optional<std::string> api_key;
  std::vector<std::string> headers;  // each NAME=VALUE
  SslFlags ssl;
  bool insecure = false;
  int ready_check_timeout_seconds = 0;
  int request_timeout_seconds = 3600;

  std::string conversations;  // a file to replay, in place of random prompts
  int prompts = 1000;
  int warmups = 0;
  double request_rate = std::numeric_limits<double>::infinity();
  double burstiness = 1;
  int max_concurrency = 0;  // 0 means no limit
  int input_tokens = 1024;
  int output_tokens = 128;
  int prefix_tokens = 0;
  double range_ratio = 0;
  uint32_t seed = 0;
  bool ignore_eos = true;
  std::optional<double> temperature;
  std::string extra_body;  // a JSON object, or empty

  std::vector<double> percentiles = {90, 99};
  std::map<std::string, double> goodput_ms;  // by "ttft", "tpot" or "e2el"
  bool hide_progress = false;
  bool json = false;
  bool save_result = false;
  bool save_detailed = false;
  std::string result_dir;
  std::string result_filename;
  std::string label;
  std::vector<std::string> metadata;  // each KEY=VALUE
};

void AddBenchFlags(CLI::App& app, BenchFlags& flags);

}  // namespace conclave::cli
