// The subcommands of `conclave`, each with its flags. docs/flags.md describes them.
#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/status/status.h>

namespace conclave {

inline constexpr int kDefaultGrpcPort = 50051;
inline constexpr int kMaxRanks = 1024;

struct ModelFlags {
  std::string model;
  std::string revision;
  std::string quantization;  // only a hint
  bool dummy_weights = false;
  std::optional<std::string> chat_template;  // a file, or the source itself
  std::string speculative_config;            // valid JSON, or empty
  // These are as in ServedModel::Options.
  std::string default_chat_template_kwargs;
  std::string tool_call_parser;
  std::string reasoning_parser;
  std::string generation_config = "auto";
  std::string override_generation_config;
  std::string preferred_sampling_params;
  int max_logprobs = -1;
};

struct DeviceFlags {
  std::string device = "auto";
  int threads = 0;  // for each rank; 0 divides the cores among the machine's ranks
};

// All but the last are paths, and empty if not given.
struct SecurityFlags {
  std::string token_file;
  std::string tls_certificate;
  std::string tls_key;
  std::string tls_authorities;
  std::string tls_server_name;
};

// For one end of a connection to a client port. They are paths, and empty if not given.
struct SslFlags {
  std::string certificate;
  std::string key;  // if empty, the certificate's file holds it
  std::string authorities;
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
  int ssl_cert_reqs = 0;  // FrontTls::ClientCertificate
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
  std::string scheduling_policy = "fair";
  int max_prefill_stall_ms = 1000;  // for these four, 0 means no limit
  int long_prefill_token_threshold = 0;
  int max_num_partial_prefills = 0;
  int max_long_partial_prefills = 0;
  bool deterministic = false;
  bool enforce_eager = false;
  double gpu_memory_utilization = 0.9;
  int max_padded_exchange_mib = 64;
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

struct WorkerFlags {
  std::string coordinator;
  std::string advertise_address;
  std::string model;
  DeviceFlags device;
  SecurityFlags security;
  std::string log_format = "text";
  std::string health_host = "127.0.0.1";
  std::optional<int> health_port;
  int local_ranks = 0;  // 0 makes this process the worker, with no supervisor

  // A supervisor gives these to the workers that it starts.
  std::optional<int> preferred_rank;
  int local_index = 0;
  int ranks_on_machine = 1;
  std::optional<int> supervisor_pid;
};

struct ClientFlags {
  std::string server = "127.0.0.1:" + std::to_string(kDefaultGrpcPort);
  std::optional<std::string> api_key;
  bool tls = false;  // any of the two below turns it on too
  SslFlags ssl;
  std::string tls_server_name;
};

struct ChatFlags {
  ClientFlags client;
  std::optional<std::string> system_prompt;
  std::optional<std::string> quick;  // one question, in place of a conversation
  std::optional<int> max_tokens;
  std::optional<float> temperature;
  std::optional<int64_t> seed;
};

// docs/bench.md describes these.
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

absl::Status RunServe(const CoordinatorFlags& flags, const DeviceFlags& device);
absl::Status RunCoordinator(const CoordinatorFlags& flags);
absl::Status RunWorkerCommand(const WorkerFlags& flags);
absl::Status RunCheck(const CoordinatorFlags& serving, const CheckFlags& flags);
// For a command line that is wrong in the way that `usage_error` says. If the model is at fault
// too, which no flag would mend, this reports both as RunCheck does. Otherwise it is OK, and
// silent.
absl::Status ReportModelBeforeFlags(const ModelFlags& model, const CheckFlags& flags,
                                    const std::string& usage_error);
absl::Status RunChat(const ChatFlags& flags);
absl::Status RunStatus(const ClientFlags& flags);
absl::Status RunBench(const BenchFlags& flags);

}  // namespace conclave
