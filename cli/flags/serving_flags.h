// The flags of `serve` and `coordinator`, which `check` takes too.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "cli/flags/shared_flags.h"

namespace conclave::cli {

struct ModelFlags {
  std::string model;
  std::string revision;
  std::string quantization;  // only a hint
  std::string hf_overrides;
  bool dummy_weights = false;
  std::optional<std::string> chat_template;  // a file, or the source itself
  std::string speculative_config;            // valid JSON, or empty
  // These are as in ServedModel::Options.
  std::string default_chat_template_kwargs;
  std::string tool_call_parser;
  std::string reasoning_parser;
  std::string reasoning_config;
  std::string generation_config = "auto";
  std::string override_generation_config;
  std::string preferred_sampling_params;
  int max_logprobs = -1;
};

// 0 and empty stand for flags that were not given.
struct OffloadingFlags {
  double host_gib = 0;
  double host_ratio = 0;
  std::string folder;
  double disk_gib = 0;
};

struct CoordinatorFlags {
  ModelFlags model;
  std::vector<std::string> served_model_names;
  std::string host = "127.0.0.1";
  std::string http_host;  // empty means `host`
  int port = 8000;
  int grpc_port = kDefaultGrpcPort;
  bool disable_grpc = false;
  std::string control_host;  // empty means `host`
  int control_port = 29550;
  std::vector<std::string> api_keys;
  SslFlags ssl;
  int ssl_cert_reqs = 0;  // ListenerTls::ClientCertificate
  std::optional<std::vector<std::string>> allowed_origins;
  int client_timeout_seconds = 120;
  int max_queued_requests = 16384;
  int request_memory_mib = 1024;
  SecurityFlags security;
  bool allow_unauthenticated_workers = false;
  std::string log_format = "text";
  bool log_requests = false;
  bool disable_log_stats = false;

  int data_parallel_size = 1;
  int expert_parallel_size = 0;  // 0 makes all ranks one group
  std::string dtype = "auto";
  std::string kv_cache_dtype = "auto";
  int block_size = 16;
  int64_t kv_cache_tokens = 0;  // for these two, 0 means automatic
  int max_model_len = 0;
  int max_num_seqs = 256;
  int max_num_batched_tokens = 0;  // 0 leaves it to the device
  bool prefix_caching = true;
  OffloadingFlags offloading;
  std::string kv_events_config = "{}";  // valid
  std::string scheduling_policy = "fair";
  int max_prefill_stall_ms = 1000;  // for these four, 0 means no limit
  int long_prefill_token_threshold = 0;
  int max_num_partial_prefills = 0;
  int max_long_partial_prefills = 0;
  bool deterministic = false;
  bool enforce_eager = false;
  double gpu_memory_utilization = 0.9;
  int max_padded_exchange_mib = 256;
  int exchange_timeout_seconds = 300;
  int recovery_timeout_seconds = 120;
  int heartbeat_timeout_seconds = 5;
  int stall_timeout_seconds = 10;
  int drain_timeout_seconds = 25;  // Kubernetes waits 30 by default
  std::optional<int> spare_ranks;  // empty means automatic
};

struct CheckFlags {
  std::string gpu;  // what FindGpu takes, or empty
  bool json = false;
  // The words that cancel whichever of vLLM's and SGLang's parallel sizes were given, and so leave
  // --data-parallel-size as the number of ranks.
  std::vector<std::string> layout_resets;
};

void AddServingFlags(CLI::App& app, CoordinatorFlags& flags);
void AddListenerFlags(CLI::App& app, CoordinatorFlags& flags);
void AddControlFlags(CLI::App& app, CoordinatorFlags& flags);
void AddCheckFlags(CLI::App& app, CheckFlags& flags);

}  // namespace conclave::cli
