#include "cli/flags/serving_flags.h"

#include <charconv>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <map>

#include <absl/strings/numbers.h>

#include "base/status.h"
#include "cli/flags/flag_kinds.h"
#include "cli/flags/gpu_models.h"
#include "cli/flags/json_members.h"
#include "cli/flags/kv_events_config.h"
#include "cli/flags/speculative_config.h"
#include "kernels/operands.h"

namespace conclave::cli {
namespace {

constexpr int kMaxTokens = 1 << 30;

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
  app.add_option("--hf-overrides", flags.hf_overrides, "JSON that changes settings of config.json")
      ->check(CheckJsonObject);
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
  app.add_option(
         "--reasoning-config", flags.reasoning_config,
         R"(JSON, such as {"reasoning_start_str": "[THINK]", "reasoning_end_str": "[/THINK]"})")
      ->check(CheckJsonObject);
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
  AddCount(app, "--block-size", flags.block_size, 4096,
           "Tokens in a KV cache page; a multiple of 16")
      ->capture_default_str();
  app.add_option("--kv-cache-tokens", flags.kv_cache_tokens, "The KV cache of each rank, or auto")
      ->transform(token_count);
  app.add_option("--max-model-len", flags.max_model_len, "The longest context, or auto")
      ->transform(token_count);
  AddCount(app, "--max-num-seqs", flags.max_num_seqs, 1 << 16, "Requests in a rank's batch")
      ->capture_default_str();
  AddCount(app, "--max-num-batched-tokens", flags.max_num_batched_tokens, 1 << 20,
           "Tokens in a rank's step; by default 512 on a CPU and up to 4096 on a GPU")
      ->transform(token_count);
  app.add_flag("--enable-prefix-caching", flags.prefix_caching,
               "On by default; --no-enable-prefix-caching never reuses the KV cache");
}

void AddCacheTierFlags(CLI::App& app, CoordinatorFlags& flags) {
  const auto add_amount = [&app](const std::string& name, double& value, const std::string& help) {
    app.add_option(name, value, help)->check([](const std::string& text) {
      double amount = -1;
      const bool fits = absl::SimpleAtod(text, &amount) && amount >= 0 && amount <= 0x1p20;
      return fits ? "" : "expected a number from 0 to 1048576";
    });
  };
  OffloadingFlags& offloading = flags.offloading;
  add_amount("--kv-offloading-size", offloading.host_gib,
             "GiB of host memory that each rank adds to its machine's KV cache");
  add_amount("--kv-offloading-ratio", offloading.host_ratio,
             "The same, as a multiple of the rank's own cache");
  app.add_option("--kv-offloading-dir", offloading.folder,
                 "A folder on each worker's machine, in which pages outlast a restart")
      ->check(CheckNotEmpty);
  add_amount("--kv-offloading-dir-size", offloading.disk_gib,
             "GiB that each machine may keep there; by default 64, or a quarter of the disk");
  app.add_option("--kv-events-config", flags.kv_events_config,
                 R"(JSON, such as {"enable_kv_cache_events": true, "endpoint": "tcp://*:5557"})")
      ->check([](const std::string& text) {
        return std::string(Message(ParseKvEventsConfig(text).status()));
      });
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
  if (flags.block_size % kernels::kPageTokenMultiple != 0) {
    throw CLI::ValidationError("--block-size", "it must be a multiple of 16");
  }
  if (flags.expert_parallel_size > 0 &&
      flags.data_parallel_size % flags.expert_parallel_size != 0) {
    throw CLI::ValidationError("--expert-parallel-size", "it must divide --data-parallel-size");
  }
  if (flags.offloading.disk_gib > 0 && flags.offloading.folder.empty()) {
    throw CLI::ValidationError("--kv-offloading-dir-size", "it needs --kv-offloading-dir");
  }
  if (flags.kv_cache_tokens > 0 && flags.kv_cache_tokens < flags.max_model_len) {
    throw CLI::ValidationError("--max-model-len", "it must be at most --kv-cache-tokens");
  }
}

}  // namespace

void AddServingFlags(CLI::App& app, CoordinatorFlags& flags) {
  AddModelFlags(app, flags.model);
  AddReplyFlags(app, flags.model);
  AddRankFlags(app, flags);
  AddFaultFlags(app, flags);
  AddEngineFlags(app, flags);
  AddCacheTierFlags(app, flags);
  AddSchedulingFlags(app, flags);
  AddGpuFlags(app, flags);
  app.parse_complete_callback([&flags] { CheckTogether(flags); });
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

}  // namespace conclave::cli
