#include "cli/flags.h"

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>

#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "base/status.h"
#include "cli/credentials.h"
#include "cli/gpu_models.h"
#include "cli/speculative_config.h"
#include "cli/switching/json_text.h"
#include "kernels/operands.h"

namespace conclave {
namespace {

constexpr int kMaxTokens = 1 << 30;
constexpr int kSecondsInADay = 86400;

// As vLLM reads lengths: 32k is 32,000 and 32K is 32,768. "auto" and -1 become 0.
std::string ExpandTokenCount(std::string& text) {
  if (text == "auto" || text == "-1") {
    text = "0";
    return {};
  }
  double count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  const std::string_view suffix = end;
  const std::map<std::string_view, double> units = {
      {"", 1}, {"k", 1e3}, {"K", 0x1p10}, {"m", 1e6}, {"M", 0x1p20}};
  count *= error == std::errc() && units.contains(suffix) ? units.at(suffix) : 0;
  if (!(count >= 1 && count <= kMaxTokens)) {
    return "expected a number of tokens, such as 4096 or 32K, or auto";
  }
  text = std::to_string(std::llround(count));
  return {};
}

// vLLM and SGLang have several names for some types.
std::string NameCacheType(std::string& text) {
  if (text == "fp8_e4m3" || text == "fp8_ds_mla") text = "fp8";
  if (text == "bf16") text = "bfloat16";
  if (text != "fp8_e5m2") return {};
  return "fp8_e5m2 is not implemented; fp8 is as small and more precise, and its scales give it "
         "the range";
}

std::string CheckHostAndPort(const std::string& text) {
  const size_t colon = text.rfind(':');
  uint16_t port = 0;
  const char* const end = text.data() + text.size();
  const bool valid = colon != std::string::npos && colon > 0 &&
                     text.find('/') == std::string::npos &&
                     std::from_chars(&text[colon + 1], end, port).ptr == end && port > 0;
  return valid ? "" : "expected HOST:PORT, such as 127.0.0.1:50051";
}

std::string CheckNotEmpty(const std::string& text) { return text.empty() ? "it is empty" : ""; }

std::string CheckJsonObject(const std::string& text) {
  return std::string(Message(MembersOf(text).status()));
}

std::string CheckAssignment(const std::string& text) {
  const size_t sign = text.find('=');
  const bool valid =
      sign > 0 && sign != std::string::npos && text.find_first_of("\r\n") == text.npos;
  return valid ? "" : "expected KEY=VALUE, on one line";
}

// Also refuses NaN, which CLI::Range lets through.
CLI::Validator Between(double least, double most, const char* expected) {
  return {[=](const std::string& text) {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most ? "" : std::string("expected ") + expected;
          },
          ""};
}

// Each value comes with its own flag, and CLI11 leaves one such as [a,b] as it is.
CLI::Option* AsList(CLI::Option* option) {
  return option->multi_option_policy(CLI::MultiOptionPolicy::TakeAll)->allow_extra_args(false);
}

CLI::Option* AddCount(CLI::App& app, const std::string& name, int& value, int most,
                      const std::string& help) {
  return app.add_option(name, value, help)->check(CLI::Range(1, most).description(""));
}

void AddTimeout(CLI::App& app, const std::string& name, int& seconds, const std::string& help) {
  AddCount(app, name, seconds, kSecondsInADay, help)->capture_default_str();
}

void AddPort(CLI::App& app, const std::string& name, int& port, const std::string& help) {
  app.add_option(name, port, help)
      ->check(CLI::Range(0, 65535).description(""))
      ->capture_default_str();
}

// Not CLI11's envname, which in some versions drops a value that it finds invalid. The peer's
// variable counts as unset when it is empty, as it does there.
std::optional<std::string> KeyInEnvironment(const char* peer_variable) {
  if (const char* key = std::getenv("CONCLAVE_API_KEY")) return key;
  if (const char* key = std::getenv(peer_variable); key != nullptr && *key != '\0') return key;
  return std::nullopt;
}

void AddClientKey(CLI::App& app, std::optional<std::string>& key, const char* peer_variable) {
  key = KeyInEnvironment(peer_variable);
  app.add_option(
      "--api-key", key,
      fmt::format("The server's key; by default $CONCLAVE_API_KEY or ${}", peer_variable));
}

void AddSslFlags(CLI::App& app, SslFlags& flags, const char* certificate_help,
                 const char* authorities_help) {
  CLI::Option* const certificate =
      app.add_option("--ssl-certfile", flags.certificate, certificate_help)->check(CheckNotEmpty);
  app.add_option("--ssl-keyfile", flags.key, "Its key, if that is in another file")
      ->needs(certificate);
  app.add_option("--ssl-ca-certs", flags.authorities, authorities_help)->check(CheckNotEmpty);
}

void AddClientSslFlags(CLI::App& app, SslFlags& flags) {
  AddSslFlags(app, flags, "A PEM certificate to show to the server",
              "Who may have signed the server's; by default those that the system trusts");
}

void AddModelFlags(CLI::App& app, ModelFlags& flags) {
  app.add_option("MODEL,--model", flags.model, "A folder, or a Hugging Face name")->required();
  app.add_option("--config", "A YAML file of flags, which those given here override");
  app.add_option("--revision", flags.revision, "The branch, tag or commit to download");
  app.add_option_function<std::string>(
         "--load-format",
         [&flags](const std::string& format) { flags.dummy_weights = format == "dummy"; },
         "dummy makes the weights up, for benchmarks")
      ->check(CLI::IsMember({"auto", "safetensors", "dummy"}));
  app.add_option("-q,--quantization", flags.quantization, "Only a hint: the tensors decide");
  app.add_option("--chat-template", flags.chat_template, "A Jinja file, or the template itself");
  app.add_option("--speculative-config", flags.speculative_config,
                 R"(JSON, such as {"method": "mtp", "num_speculative_tokens": 2})")
      ->check(CheckSpeculativeConfig);
}

void AddReplyFlags(CLI::App& app, ModelFlags& flags) {
  app.add_option("--default-chat-template-kwargs", flags.default_chat_template_kwargs,
                 R"(JSON, such as {"enable_thinking": false})")
      ->check(CheckJsonObject);
  app.add_option("--tool-call-parser", flags.tool_call_parser,
                 "How tool calls are written; by default, as the checkpoint suggests");
  app.add_option("--reasoning-parser", flags.reasoning_parser, "The same for reasoning");
  app.add_option("--generation-config", flags.generation_config,
                 "A folder with the sampling defaults; auto is the checkpoint, and vllm none")
      ->check(CheckNotEmpty)
      ->capture_default_str();
  app.add_option("--override-generation-config", flags.override_generation_config,
                 R"(JSON, such as {"temperature": 0.5})")
      ->check(CheckJsonObject);
  app.add_option("--preferred-sampling-params", flags.preferred_sampling_params,
                 "The same, but its max_new_tokens is only a default")
      ->check(CheckJsonObject);
  app.add_option("--max-logprobs", flags.max_logprobs,
                 "How many of the likeliest tokens a request may ask for; never over 20")
      ->check(CLI::Range(-1, std::numeric_limits<int>::max()).description(""));
}

void AddDeviceFlags(CLI::App& app, DeviceFlags& flags) {
  app.add_option("--device", flags.device, "Where the model runs")
      ->check(CLI::IsMember({"auto", "cpu", "cuda"}))
      ->capture_default_str();
  AddCount(app, "--threads", flags.threads, 1024, "For each rank; by default they share the cores");
}

void AddLogFormat(CLI::App& app, std::string& format) {
  app.add_option("--log-format", format, "json writes one object a line")
      ->check(CLI::IsMember({"text", "json"}))
      ->capture_default_str();
}

// Returns the flag of the certificate.
CLI::Option* AddSecurityFlags(CLI::App& app, SecurityFlags& flags) {
  const auto add = [&](const char* name, std::string& path, const char* help) {
    return app.add_option(name, path, help)->check(CheckNotEmpty);
  };
  add("--cluster-token-file", flags.token_file,
      "The secret that workers present; by default $CONCLAVE_CLUSTER_TOKEN");
  CLI::Option* const certificate = add("--control-tls-cert", flags.tls_certificate,
                                       "A PEM certificate, for mutual TLS on the control port");
  for (CLI::Option* const other :
       {add("--control-tls-key", flags.tls_key, "Its key"),
        add("--control-tls-ca", flags.tls_authorities, "Who may have signed the other side's")}) {
    certificate->needs(other);
    other->needs(certificate);
  }
  return certificate;
}

void AddAdmissionFlags(CLI::App& app, CoordinatorFlags& flags) {
  if (const auto key = KeyInEnvironment("VLLM_API_KEY")) flags.api_keys = {*key};
  AsList(app.add_option("--api-key", flags.api_keys,
                        "Require one of these bearer tokens; by default $CONCLAVE_API_KEY or "
                        "$VLLM_API_KEY"));
  AddSslFlags(app, flags.ssl, "A PEM certificate, for TLS on both client ports",
              "Who may have signed a client's certificate");
  app.add_option("--ssl-cert-reqs", flags.ssl_cert_reqs,
                 "1 asks clients for a certificate, and 2 requires one")
      ->check(CLI::Range(0, 2).description(""));
  const auto set_origins = [&flags](const std::string& text) {
    const absl::StatusOr<std::vector<std::string>> origins = StringsOf(text);
    if (!origins.ok()) {
      throw CLI::ValidationError("--allowed-origins", std::string(Message(origins.status())));
    }
    flags.allowed_origins = *origins;
  };
  app.add_option_function<std::string>(
      "--allowed-origins", set_origins,
      "Whose pages may call, as a JSON list; by default all with a key, else this machine's");
  AddTimeout(app, "--client-timeout-seconds", flags.client_timeout_seconds,
             "How long a client may stay silent, or leave its reply unread");
  AddCount(app, "--max-queued-requests", flags.max_queued_requests, 1 << 24,
           "Refuse requests while this many are waiting")
      ->capture_default_str();
  AddCount(app, "--request-memory-mib", flags.request_memory_mib, 1 << 20,
           "What all open requests may hold, in the coordinator and the workers")
      ->capture_default_str();
}

void AddListenerFlags(CLI::App& app, CoordinatorFlags& flags) {
  if (const char* host = std::getenv("CONCLAVE_HOST"); host != nullptr && *host != '\0') {
    flags.host = host;
  }
  app.add_option("--host", flags.host, "The address for clients")->capture_default_str();
  app.add_option("--http-host", flags.http_host, "Another address for HTTP alone");
  AddPort(app, "--port", flags.port, "The HTTP port");
  AddPort(app, "--grpc-port", flags.grpc_port, "The gRPC port");
  app.add_flag("--disable-grpc", flags.disable_grpc, "Open no gRPC port for clients");
  AsList(app.add_option("--served-model-name", flags.served_model_names,
                        "The model's names in the API"))
      ->check(CheckNotEmpty);
  AddAdmissionFlags(app, flags);
  AddLogFormat(app, flags.log_format);
  app.add_flag("--enable-log-requests", flags.log_requests,
               "Log the end of each request, without its text");
  app.add_flag("--disable-log-stats", flags.disable_log_stats,
               "Log no periodic line of throughput, queue and cache");
}

void AddRankFlags(CLI::App& app, CoordinatorFlags& flags) {
  AddCount(app, "--data-parallel-size", flags.data_parallel_size, kMaxRanks, "The number of ranks")
      ->capture_default_str();
  AddCount(app, "--expert-parallel-size", flags.expert_parallel_size, kMaxRanks,
           "How many ranks share one copy of the experts; by default all");
  app.add_flag("--enable-expert-parallel")->description("Always on");
}

void AddFaultFlags(CLI::App& app, CoordinatorFlags& flags) {
  const auto set_spare_ranks = [&flags](const std::string& text) {
    flags.spare_ranks.reset();
    if (text == "auto") return;
    uint16_t count = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
    if (error != std::errc() || end != text.data() + text.size()) {
      throw CLI::ValidationError("--spare-ranks", "expected a number of ranks, or auto");
    }
    flags.spare_ranks = count;
  };
  app.add_option_function<std::string>(
      "--spare-ranks", set_spare_ranks,
      "Keep room for the experts of this many lost ranks; by default 1, where that fits");
  AddTimeout(app, "--heartbeat-timeout-seconds", flags.heartbeat_timeout_seconds,
             "A worker that is silent for this long is dead");
  AddTimeout(app, "--stall-timeout-seconds", flags.stall_timeout_seconds,
             "A worker that is blocked in a step, or a GPU in one layer, for this long is hung");
  AddTimeout(app, "--drain-timeout-seconds", flags.drain_timeout_seconds,
             "How long requests may go on after SIGTERM");
  AddTimeout(app, "--distributed-timeout-seconds", flags.exchange_timeout_seconds,
             "The longest that a rank waits for another within a step");
  AddTimeout(app, "--recovery-timeout-seconds", flags.recovery_timeout_seconds,
             "The longest that a request waits when no group can run it");
}

void AddEngineFlags(CLI::App& app, CoordinatorFlags& flags) {
  const CLI::Validator token_count(ExpandTokenCount, "");
  app.add_option("--dtype", flags.dtype, "float32 rounds nothing")
      ->check(CLI::IsMember({"auto", "bfloat16", "float16", "half", "float32", "float"}))
      ->capture_default_str();
  app.add_option("--kv-cache-dtype", flags.kv_cache_dtype, "auto follows --dtype")
      ->transform(CLI::Validator(NameCacheType, ""))
      ->check(CLI::IsMember({"auto", "fp8", "bfloat16", "float16", "float32"}))
      ->capture_default_str();
  AddCount(app, "--block-size", flags.block_size, 4096, "Tokens in a cache page; a multiple of 16")
      ->capture_default_str();
  app.add_option("--kv-cache-tokens", flags.kv_cache_tokens, "The cache of each rank, or auto")
      ->transform(token_count);
  app.add_option("--max-model-len", flags.max_model_len, "The longest context, or auto")
      ->transform(token_count);
  AddCount(app, "--max-num-seqs", flags.max_num_seqs, 1 << 16, "Requests in a rank's batch")
      ->capture_default_str();
  AddCount(app, "--max-num-batched-tokens", flags.max_num_batched_tokens, 1 << 20,
           "Tokens in a rank's step; by default 512 on a CPU and up to 4096 on a GPU")
      ->transform(token_count);
  app.add_flag("--enable-prefix-caching", flags.prefix_caching,
               "On by default; --no-enable-prefix-caching never reuses the cache");
}

void AddSchedulingFlags(CLI::App& app, CoordinatorFlags& flags) {
  app.add_option("--scheduling-policy", flags.scheduling_policy,
                 "fair lets short requests pass long ones; fcfs serves the oldest first; priority "
                 "lets a lower value preempt a higher")
      ->check(CLI::IsMember({"fair", "fcfs", "priority"}))
      ->capture_default_str();
  const auto add_limit = [&app](const std::string& name, int& value, const std::string& help) {
    app.add_option(name, value, help + "; 0 is no limit")
        ->check(CLI::Range(0, kMaxTokens).description(""))
        ->capture_default_str();
  };
  add_limit("--max-prefill-stall-ms", flags.max_prefill_stall_ms,
            "How much longer prefill may make a step while its group decodes");
  add_limit("--long-prefill-token-threshold", flags.long_prefill_token_threshold,
            "The most tokens of one prompt in a step that other requests share");
  add_limit("--max-num-partial-prefills", flags.max_num_partial_prefills,
            "How many prompts a rank may have partly computed");
  add_limit("--max-long-partial-prefills", flags.max_long_partial_prefills,
            "How many of those may be longer than the threshold");
}

void AddGpuFlags(CLI::App& app, CoordinatorFlags& flags) {
  if (const char* invariant = std::getenv("VLLM_BATCH_INVARIANT")) {
    flags.deterministic = std::string_view(invariant) == "1";
  }
  app.add_flag("--deterministic", flags.deterministic,
               "Give the same tokens in any batch and on any ranks; always on for the CPU");
  app.add_flag("--enforce-eager", flags.enforce_eager, "Use no CUDA graphs");
  app.add_option("--gpu-memory-utilization", flags.gpu_memory_utilization,
                 "The share of each GPU's memory to use")
      ->capture_default_str();
  app.add_option("--max-padded-exchange-mib", flags.max_padded_exchange_mib,
                 "A layer that would send more in fixed-size messages sends exact counts")
      ->check(CLI::Range(0, 4096).description(""))
      ->capture_default_str();
}

void CheckApiKey(const std::optional<std::string>& key) {
  if (key && !IsPrintableSecret(*key)) {
    throw CLI::ValidationError("--api-key or its variable",
                               "it must be one or more ASCII letters, digits or punctuation marks");
  }
}

void CheckTogether(const CoordinatorFlags& flags) {
  for (const std::string& key : flags.api_keys) CheckApiKey(key);
  if (flags.ssl_cert_reqs > 0 && (flags.ssl.certificate.empty() || flags.ssl.authorities.empty())) {
    throw CLI::ValidationError("--ssl-cert-reqs", "it needs --ssl-certfile and --ssl-ca-certs");
  }
  if (flags.ssl.certificate.empty() && !flags.ssl.authorities.empty()) {
    throw CLI::ValidationError("--ssl-ca-certs", "it needs --ssl-certfile");
  }
  if (!(flags.gpu_memory_utilization > 0 && flags.gpu_memory_utilization <= 1)) {
    throw CLI::ValidationError("--gpu-memory-utilization", "it must be above 0 and at most 1");
  }
  if (flags.block_size % kPageTokenMultiple != 0) {
    throw CLI::ValidationError("--block-size", "it must be a multiple of 16");
  }
  if (flags.expert_parallel_size > 0 &&
      flags.data_parallel_size % flags.expert_parallel_size != 0) {
    throw CLI::ValidationError("--expert-parallel-size", "it must divide --data-parallel-size");
  }
  if (flags.kv_cache_tokens > 0 && flags.kv_cache_tokens < flags.max_model_len) {
    throw CLI::ValidationError("--max-model-len", "it must be at most --kv-cache-tokens");
  }
}

void AddServingFlags(CLI::App& app, CoordinatorFlags& flags) {
  AddModelFlags(app, flags.model);
  AddReplyFlags(app, flags.model);
  AddRankFlags(app, flags);
  AddFaultFlags(app, flags);
  AddEngineFlags(app, flags);
  AddSchedulingFlags(app, flags);
  AddGpuFlags(app, flags);
  app.parse_complete_callback([&flags] { CheckTogether(flags); });
}

void AddControlFlags(CLI::App& app, CoordinatorFlags& flags) {
  app.add_option("--control-host", flags.control_host,
                 "The address for workers; by default --host");
  AddPort(app, "--control-port", flags.control_port, "The port for workers");
  AddSecurityFlags(app, flags.security);
  app.add_flag("--allow-unauthenticated-workers", flags.allow_unauthenticated_workers,
               "Accept workers from other machines with no token and no TLS");
}

void AddCheckFlags(CLI::App& app, CheckFlags& flags) {
  app.add_option("--gpu", flags.gpu, "A card such as h100, or its GiB. Fail unless the model fits")
      ->check([](const std::string& text) { return std::string(Message(FindGpu(text).status())); });
  app.add_flag("--json", flags.json, "Print one JSON object, whatever the verdict");
}

void AddWorkerFlags(CLI::App& app, WorkerFlags& flags) {
  app.add_option("--coordinator", flags.coordinator, "HOST:PORT of its --control-port")
      ->required()
      ->check(CheckHostAndPort);
  app.add_option("--advertise-address", flags.advertise_address,
                 "Where other ranks reach this one; by default, as the coordinator does");
  app.add_option("--model", flags.model, "The checkpoint here, if its path differs");
  AddCount(app, "--local-ranks", flags.local_ranks, kMaxRanks, "Start and restart this many");
  AddDeviceFlags(app, flags.device);
  CLI::Option* const certificate = AddSecurityFlags(app, flags.security);
  app.add_option("--control-tls-server-name", flags.security.tls_server_name,
                 "The name in the coordinator's certificate, if it is not the one dialled")
      ->needs(certificate);
  app.add_option("--health-host", flags.health_host, "The address for probes")
      ->capture_default_str();
  app.add_option("--health-port", flags.health_port, "Answer /live, /started and /health here")
      ->check(CLI::Range(0, 65535).description(""));
  AddLogFormat(app, flags.log_format);
  // An empty group hides a flag.
  app.add_option("--preferred-rank", flags.preferred_rank)->group("");
  app.add_option("--local-index", flags.local_index)->check(CLI::Range(0, kMaxRanks))->group("");
  AddCount(app, "--ranks-on-machine", flags.ranks_on_machine, kMaxRanks, "")->group("");
  app.add_option("--supervisor-pid", flags.supervisor_pid)->group("");
}

void AddClientFlags(CLI::App& app, ClientFlags& flags) {
  app.add_option("--server", flags.server, "HOST:PORT of its --grpc-port")
      ->check(CheckHostAndPort)
      ->capture_default_str();
  AddClientKey(app, flags.api_key, "VLLM_API_KEY");
  app.add_flag("--tls", flags.tls, "Use TLS, as each of the next flags also does");
  AddClientSslFlags(app, flags.ssl);
  app.add_option("--tls-server-name", flags.tls_server_name,
                 "The name in the server's certificate, if it is not the one dialled");
  app.parse_complete_callback([&flags] { CheckApiKey(flags.api_key); });
}

void AddChatFlags(CLI::App& app, ChatFlags& flags) {
  AddClientFlags(app, flags.client);
  app.add_option("-q,--quick", flags.quick, "Ask one question and exit");
  app.add_option("--system-prompt", flags.system_prompt, "The conversation's first message");
  app.add_option("--max-tokens", flags.max_tokens, "The longest answer");
  app.add_option("--temperature", flags.temperature, "0 is greedy");
  app.add_option("--seed", flags.seed, "Makes the answers repeatable");
}

void AddBenchServerFlags(CLI::App& app, BenchFlags& flags) {
  app.add_option("--base-url", flags.base_url, "Such as https://example.com; or the next two");
  app.add_option("--host", flags.host)->capture_default_str();
  AddPort(app, "--port", flags.port, "");
  app.add_option("--backend", flags.backend, "Completions, or chat")
      ->check(CLI::IsMember({"openai", "vllm", "openai-chat"}))
      ->capture_default_str();
  app.add_option("--endpoint", flags.endpoint, "The path; by default the backend's");
  app.add_option("--model", flags.model, "By default, the first that the server lists");
  app.add_option("--served-model-name", flags.served_model_name, "Sent in place of --model");
  AddClientKey(app, flags.api_key, "OPENAI_API_KEY");
  AsList(app.add_option("--header", flags.headers, "NAME=VALUE"))->check(CheckAssignment);
  AddClientSslFlags(app, flags.ssl);
  app.add_flag("--insecure", flags.insecure, "Do not verify the server's certificate");
  app.add_option("--ready-check-timeout-sec", flags.ready_check_timeout_seconds,
                 "Wait this long for the server to serve")
      ->check(CLI::Range(0, kSecondsInADay).description(""));
  AddTimeout(app, "--request-timeout-sec", flags.request_timeout_seconds,
             "A request that takes longer fails");
  app.parse_complete_callback([&flags] { CheckApiKey(flags.api_key); });
}

void AddBenchLoadFlags(CLI::App& app, BenchFlags& flags) {
  constexpr int kMost = 1 << 24;
  const CLI::Validator any_count = CLI::Range(0, kMost).description("");
  AddCount(app, "--num-prompts", flags.prompts, kMost, "How many requests")->capture_default_str();
  app.add_option("--num-warmups", flags.warmups, "Requests before those")->check(any_count);
  app.add_option("--request-rate", flags.request_rate, "A second; inf sends all at once")
      ->check(Between(1e-3, HUGE_VAL, "0.001 or more, or inf"))
      ->capture_default_str();
  app.add_option("--burstiness", flags.burstiness, "1 is Poisson, less is burstier, inf is even")
      ->check(Between(1e-3, HUGE_VAL, "0.001 or more, or inf"))
      ->capture_default_str();
  AddCount(app, "--max-concurrency", flags.max_concurrency, kMost, "The most requests in flight");
  AddCount(app, "--random-input-len", flags.input_tokens, kMost, "Tokens in a prompt")
      ->capture_default_str();
  AddCount(app, "--random-output-len", flags.output_tokens, kMost, "Tokens in a reply")
      ->capture_default_str();
  app.add_option("--random-prefix-len", flags.prefix_tokens, "More tokens, that all prompts share")
      ->check(any_count);
  app.add_option("--random-range-ratio", flags.range_ratio, "Lengths vary by up to this share")
      ->check(Between(0, std::nextafter(1.0, 0.0), "0 or more, and less than 1"));
  app.add_option("--seed", flags.seed, "For prompts, lengths and arrivals")->capture_default_str();
  app.add_flag("--ignore-eos", flags.ignore_eos, "On by default; --no-ignore-eos lets replies end");
  app.add_option("--temperature", flags.temperature, "By default the server's")
      ->check(Between(0, 1000, "0 to 1000"));
  app.add_option("--extra-body", flags.extra_body, "JSON to add to a request; null removes a field")
      ->check(CheckJsonObject);
}

void SetGoodput(const std::vector<std::string>& objectives, BenchFlags& flags) {
  for (const std::string& objective : objectives) {
    const std::string metric = objective.substr(0, 4);
    char* end = nullptr;
    const bool named = (metric == "ttft" || metric == "tpot" || metric == "e2el") &&
                       objective.size() > 5 && objective[4] == ':';
    const double limit = named ? std::strtod(&objective[5], &end) : -1;
    if (!(limit >= 0) || *end != '\0') {
      throw CLI::ValidationError("--goodput", "expected ttft:MS, tpot:MS or e2el:MS");
    }
    flags.goodput_ms[metric] = limit;
  }
}

void AddBenchReportFlags(CLI::App& app, BenchFlags& flags) {
  AsList(app.add_option("--metric-percentiles", flags.percentiles, "By default 90,99"))
      ->delimiter(',')
      ->check(Between(0, 100, "percentiles from 0 to 100"));
  AsList(app.add_option_function<std::vector<std::string>>(
      "--goodput", [&flags](const std::vector<std::string>& texts) { SetGoodput(texts, flags); },
      "Limits in ms for a request to count as good, such as ttft:500 tpot:50"));
  app.add_flag("--disable-tqdm", flags.hide_progress, "Show no progress");
  app.add_flag("--json", flags.json, "Print JSON in place of the table");
  app.add_flag("--save-result", flags.save_result, "Write the JSON to a file");
  app.add_flag("--save-detailed", flags.save_detailed, "Put every request's figures in the JSON");
  app.add_option("--result-dir", flags.result_dir, "That file's folder");
  app.add_option("--result-filename", flags.result_filename, "Its name; implies --save-result");
  app.add_option("--label", flags.label, "A name for the run, in the JSON");
  AsList(app.add_option("--metadata", flags.metadata, "KEY=VALUE, for the JSON"))
      ->check(CheckAssignment);
}

}  // namespace

void AddCommands(CLI::App& app, AllFlags& flags, Runner& chosen) {
  const auto add = [&](const char* name, const char* help, Runner run) {
    return app.add_subcommand(name, help)->final_callback([&chosen, run] { chosen = run; });
  };
  CLI::App& serve = *add("serve", "Serve a model on this machine",
                         [](const AllFlags& all) { return RunServe(all.coordinator, all.device); });
  AddServingFlags(serve, flags.coordinator);
  AddListenerFlags(serve, flags.coordinator);
  AddDeviceFlags(serve, flags.device);
  serve.footer("vLLM's and SGLang's flags are taken too, such as --tensor-parallel-size and --tp.");

  CLI::App& coordinator = *add("coordinator", "Serve a model with workers that join from anywhere",
                               [](const AllFlags& all) { return RunCoordinator(all.coordinator); });
  AddServingFlags(coordinator, flags.coordinator);
  AddListenerFlags(coordinator, flags.coordinator);
  AddControlFlags(coordinator, flags.coordinator);

  CLI::App& check = *add("check", "Say whether a checkpoint can be loaded, and if not, why",
                         [](const AllFlags& all) { return RunCheck(all.coordinator, all.check); });
  AddCheckFlags(check, flags.check);
  AddServingFlags(check, flags.coordinator);
  check.footer("The other flags of serve and coordinator are accepted, and change nothing.");
  check.option_defaults()->group("");
  AddListenerFlags(check, flags.coordinator);
  AddControlFlags(check, flags.coordinator);
  AddDeviceFlags(check, flags.device);

  AddWorkerFlags(*add("worker", "Join a coordinator as one of its ranks",
                      [](const AllFlags& all) { return RunWorkerCommand(all.worker); }),
                 flags.worker);
  AddChatFlags(*add("chat", "Talk to a running server",
                    [](const AllFlags& all) { return RunChat(all.chat); }),
               flags.chat);
  AddClientFlags(*add("status", "Show the ranks of a running server",
                      [](const AllFlags& all) { return RunStatus(all.chat.client); }),
                 flags.chat.client);

  CLI::App& bench = *add("bench", "Measure an OpenAI-compatible server under load",
                         [](const AllFlags& all) { return RunBench(all.bench); });
  AddBenchServerFlags(bench, flags.bench);
  AddBenchLoadFlags(bench, flags.bench);
  AddBenchReportFlags(bench, flags.bench);
}

}  // namespace conclave
