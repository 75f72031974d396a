#include "cli/switching/combinations.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>

#include "base/arithmetic.h"
#include "base/printable.h"
#include "base/status.h"
#include "cli/flags/json_members.h"
#include "cli/flags/serving_flags.h"
#include "cli/flags/speculative_config.h"
#include "kernels/slot_operands.h"

namespace conclave::cli {
namespace {

constexpr int kMostPerStep = 1 << 30;
constexpr int kSglangDrafts = 3;

std::optional<std::string> Get(const Settings& settings, const std::string& flag) {
  const auto found = settings.values.find(flag);
  if (found == settings.values.end()) return std::nullopt;
  return found->second.back();
}

std::optional<std::string> Take(Settings& settings, const std::string& flag) {
  std::optional<std::string> value = Get(settings, flag);
  settings.values.erase(flag);
  return value;
}

// A flag of Conclave's own that is also given takes precedence.
void SetDefault(Settings& settings, const std::string& flag, const std::string& value) {
  settings.values.insert({flag, {value}});
}

// `absent` if the flag is not given.
absl::StatusOr<int> TakeCount(Settings& settings, const std::string& flag, int absent, int most) {
  const std::optional<std::string> text = Take(settings, flag);
  if (!text) return absent;
  if (int count = 0; absl::SimpleAtoi(*text, &count) && count >= 1 && count <= most) return count;
  return InvalidArgument("{}: expected a whole number from 1 to {}, found \"{}\"", flag, most,
                         Printable(*text, 40));
}

struct Layout {
  int model_ranks = 1;  // that one copy of the model's layers spans in the peer
  int replicas = 1;
  int attention_replicas = 1;  // SGLang's, within one copy
};

absl::StatusOr<Layout> TakeLayout(Settings& settings) {
  for (const char* flag : {"--tensor-parallel-size", "--pipeline-parallel-size",
                           "--prefill-context-parallel-size", "--attn-dp-size"}) {
    if (Get(settings, flag))
      settings.layout_resets.insert(settings.layout_resets.end(), {flag, "1"});
  }
  if (Get(settings, "--enable-dp-attention") == "true") {
    settings.layout_resets.emplace_back("--enable-dp-attention=false");
  }
  Layout layout;
  for (const char* flag :
       {"--tensor-parallel-size", "--pipeline-parallel-size", "--prefill-context-parallel-size"}) {
    ASSIGN_OR_RETURN(const int size, TakeCount(settings, flag, 1, kMaxRanks));
    layout.model_ranks *= size;
  }
  ASSIGN_OR_RETURN(layout.replicas, TakeCount(settings, "--data-parallel-size", 1, kMaxRanks));
  ASSIGN_OR_RETURN(const int local,
                   TakeCount(settings, "--data-parallel-size-local", layout.replicas, kMaxRanks));
  if (local != layout.replicas) {
    return InvalidArgument(
        "--data-parallel-size-local must equal --data-parallel-size; for several machines, run "
        "`conclave coordinator` on one and `conclave worker` on each");
  }
  ASSIGN_OR_RETURN(layout.attention_replicas, TakeCount(settings, "--attn-dp-size", 1, kMaxRanks));
  if (Take(settings, "--enable-dp-attention") == "true" && layout.replicas > 1) {
    layout.attention_replicas = std::exchange(layout.replicas, 1);
  }
  if (layout.model_ranks % layout.attention_replicas != 0) {
    return InvalidArgument("the attention's data-parallel size, {}, must divide --tp-size, {}",
                           layout.attention_replicas, layout.model_ranks);
  }
  if (layout.model_ranks > kMaxRanks / layout.replicas) {
    return InvalidArgument("the parallel sizes come to more than {} ranks", kMaxRanks);
  }
  return layout;
}

// SGLang states some limits for several GPUs together, and Conclave for each rank.
absl::Status ShareOut(Settings& settings, const std::string& total_flag, int shares,
                      const std::string& flag) {
  ASSIGN_OR_RETURN(const int total, TakeCount(settings, total_flag, 0, kMostPerStep));
  if (total == 0) return absl::OkStatus();
  SetDefault(settings, flag, std::to_string(DivideRoundingUp(total, shares)));
  if (shares > 1) {
    settings.notices.push_back(fmt::format("{} {} gives each rank {} {}", total_flag, total, flag,
                                           Printable(*Get(settings, flag))));
  }
  return absl::OkStatus();
}

// A value that is no number is left to the check of Conclave's flag.
std::string Scaled(const std::string& text, double factor) {
  double amount = 0;
  return absl::SimpleAtod(text, &amount) ? fmt::format("{}", amount * factor) : text;
}

// vLLM's size is for all the GPUs of one copy of the model.
void ShareOutOffloading(Settings& settings, int model_ranks) {
  const std::optional<std::string> total = Get(settings, "--kv-offloading-size");
  if (!total || model_ranks == 1) return;
  const std::string share = Scaled(*total, 1.0 / model_ranks);
  settings.values["--kv-offloading-size"] = {share};
  settings.notices.push_back(fmt::format("--kv-offloading-size {} gives each rank {} GiB",
                                         Printable(*total), Printable(share)));
}

void ResolveHierarchicalCache(Settings& settings) {
  const std::optional<std::string> ratio = Take(settings, "--hicache-ratio");
  const std::optional<std::string> gigabytes = Take(settings, "--hicache-size");
  const std::optional<std::string> storage = Take(settings, "--hicache-storage-backend");
  if (Take(settings, "--enable-hierarchical-cache") != "true") {
    if (!ratio && !gigabytes && !storage) return;
    settings.notices.emplace_back(
        "the --hicache flags have no effect without --enable-hierarchical-cache");
    return;
  }
  SetDefault(settings, "--kv-offloading-ratio", ratio.value_or("2"));
  if (gigabytes) SetDefault(settings, "--kv-offloading-size", Scaled(*gigabytes, 1e9 / 0x1p30));
  if (storage == "file") {
    const char* folder = std::getenv("SGLANG_HICACHE_FILE_BACKEND_STORAGE_DIR");
    SetDefault(settings, "--kv-offloading-dir",
               folder != nullptr && *folder != '\0' ? folder : "/tmp/hicache");
  } else if (storage) {
    settings.notices.push_back(
        fmt::format("--hicache-storage-backend {} has no effect: the only storage is a folder",
                    Printable(*storage, 40)));
  }
}

absl::Status ResolveRanks(bool sglang, Settings& settings) {
  ASSIGN_OR_RETURN(const Layout layout, TakeLayout(settings));
  const int ranks = layout.model_ranks * layout.replicas;
  SetDefault(settings, "--data-parallel-size", std::to_string(ranks));

  // SGLang's flag of this name only says how a replica divides its experts.
  if (sglang && layout.model_ranks > 1 && Take(settings, "--expert-parallel-size")) {
    settings.notices.emplace_back(
        "--expert-parallel-size has no effect in SGLang's command line: a replica is a group");
  }
  // SGLang's replicas each hold every expert. vLLM's share them.
  const bool separate_replicas =
      layout.replicas > 1 &&
      (sglang || settings.spellings.contains("--dp") || settings.spellings.contains("--dp-size"));
  if (separate_replicas) {
    SetDefault(settings, "--expert-parallel-size", std::to_string(layout.model_ranks));
  }
  if (layout.model_ranks > 1 || separate_replicas) {
    const std::optional<std::string> group = Get(settings, "--expert-parallel-size");
    settings.notices.push_back(fmt::format(
        "the parallel sizes give {} expert-parallel ranks in {}: experts are divided among a "
        "group's ranks, and each rank holds all other weights",
        ranks, group ? "groups of " + Printable(*group) : "one group"));
  }
  ShareOutOffloading(settings, layout.model_ranks);
  RETURN_IF_ERROR(
      ShareOut(settings, "--max-running-requests", layout.model_ranks, "--max-num-seqs"));
  return ShareOut(settings, "--chunked-prefill-size", layout.attention_replicas,
                  "--max-num-batched-tokens");
}

absl::Status ResolveSglangSpeculation(Settings& settings) {
  const std::string algorithm =
      absl::AsciiStrToUpper(Take(settings, "--speculative-algorithm").value_or(""));
  ASSIGN_OR_RETURN(const int steps, TakeCount(settings, "--speculative-num-steps", 0, 1024));
  ASSIGN_OR_RETURN(const int verified,
                   TakeCount(settings, "--speculative-num-draft-tokens", 0, 1024));
  if (algorithm.empty()) {
    if (steps + verified == 0) return absl::OkStatus();
    settings.notices.emplace_back(
        "--speculative-num-steps and --speculative-num-draft-tokens have no effect without "
        "--speculative-algorithm");
    return absl::OkStatus();
  }
  const bool ngram = algorithm == "NGRAM";
  if (!ngram && algorithm != "EAGLE" && algorithm != "NEXTN" && algorithm != "DSPARK") {
    return InvalidArgument(
        "--speculative-algorithm {} is not supported: EAGLE and NEXTN draft with the checkpoint's "
        "MTP block, DSPARK with its DSpark drafter, and NGRAM with n-grams",
        Printable(algorithm, 40));
  }
  // SGLang counts the token that the drafts follow among those that it verifies.
  int drafts = verified > 0 ? std::max(verified - 1, 1) : kSglangDrafts;
  if (!ngram && steps > 0) drafts = steps;
  const bool dspark = algorithm == "DSPARK";
  if (dspark && verified + steps == 0) drafts = kernels::kMostSlotDrafts;
  const char* block = dspark ? "dspark" : "mtp";
  SetDefault(settings, "--speculative-config",
             fmt::format(R"({{"method": "{}", "num_speculative_tokens": {}}})",
                         ngram ? "ngram" : block, std::min(drafts, kMostDrafts)));
  settings.notices.push_back(fmt::format("--speculative-algorithm gives --speculative-config {}",
                                         Printable(*Get(settings, "--speculative-config"))));
  return absl::OkStatus();
}

// Leaves a value that is no JSON object to the flag's own check.
void DropDraftTuning(Settings& settings) {
  const auto found = settings.values.find("--speculative-config");
  if (found == settings.values.end()) return;
  std::string& config = found->second.back();
  const auto members = MembersOf(config);
  for (const char* key :
       {"attention_backend", "disable_padded_drafter_batch", "draft_sample_method",
        "draft_tensor_parallel_size", "enforce_eager", "moe_backend"}) {
    if (!members.ok() || !members->contains(key)) continue;
    config = *WithoutKey(config, key);
    settings.notices.push_back(
        fmt::format("--speculative-config.{} has no effect: drafts run as the model does", key));
  }
}

absl::Status ResolveStructuredOutputs(Settings& settings) {
  constexpr const char* kFlag = "--structured-outputs-config";
  const auto members = MembersOf(Take(settings, kFlag).value_or("{}"));
  RETURN_IF_ERROR(WithContext(members.status(), kFlag));
  for (const auto& [key, value] : *members) {
    if (key == "reasoning_parser") {
      SetDefault(settings, "--reasoning-parser", value);
    } else if (key == "backend" || key == "disable_any_whitespace" || value == "false") {
      settings.notices.push_back(
          fmt::format("{}.{} has no effect: XGrammar is always used, with a limit on whitespace",
                      kFlag, Printable(key)));
    } else {
      return InvalidArgument("{}.{} is not supported", kFlag, Printable(key));
    }
  }
  return absl::OkStatus();
}

absl::Status ResolveTokenizer(Settings& settings) {
  const auto folder = [](const std::string& path) {
    return (std::filesystem::path(path) / "").lexically_normal();
  };
  const std::string model = Get(settings, "--model").value_or("");
  const std::string revision = Get(settings, "--revision").value_or("main");
  if (folder(Take(settings, "--tokenizer").value_or(model)) != folder(model) ||
      Take(settings, "--tokenizer-revision").value_or(revision) != revision) {
    return InvalidArgument(
        "--tokenizer and --tokenizer-revision are supported only where they name the model itself; "
        "serve a folder that holds both the weights and that tokenizer");
  }
  return absl::OkStatus();
}

absl::Status ResolveSamplingDefaults(Settings& settings) {
  const std::string source = Take(settings, "--sampling-defaults").value_or("model");
  if (source == "openai") SetDefault(settings, "--generation-config", "vllm");
  if (source == "openai" || source == "model") return absl::OkStatus();
  return InvalidArgument("--sampling-defaults: expected model or openai");
}

absl::Status ResolvePorts(bool started_as_sglang, Settings& settings) {
  if (started_as_sglang) {
    SetDefault(settings, "--host", "127.0.0.1");
    SetDefault(settings, "--port", "30000");
  }
  if (Take(settings, "--grpc") != "true") return absl::OkStatus();
  if (Get(settings, "--disable-grpc") == "true") {
    return InvalidArgument("--grpc asks for the port that --disable-grpc turns off");
  }
  if (settings.values.contains("--grpc-port")) return absl::OkStatus();
  SetDefault(settings, "--grpc-port", Take(settings, "--port").value_or("8000"));
  SetDefault(settings, "--port", "0");
  // vLLM opens no HTTP port then, so nobody will have thought of guarding one.
  SetDefault(settings, "--http-host", "127.0.0.1");
  settings.notices.push_back(
      fmt::format("--grpc puts gRPC on --port, and HTTP on a free port of {}",
                  Printable(*Get(settings, "--http-host"))));
  return absl::OkStatus();
}

}  // namespace

absl::Status ResolveCombinations(const Invocation& invocation, Settings& settings) {
  const bool sglang = invocation.as_sglang || settings.spellings.contains("--model-path");
  RETURN_IF_ERROR(ResolveRanks(sglang, settings));
  ResolveHierarchicalCache(settings);
  RETURN_IF_ERROR(ResolveSglangSpeculation(settings));
  DropDraftTuning(settings);
  RETURN_IF_ERROR(ResolveStructuredOutputs(settings));
  RETURN_IF_ERROR(ResolveTokenizer(settings));
  RETURN_IF_ERROR(ResolveSamplingDefaults(settings));
  return ResolvePorts(invocation.as_sglang || (sglang && !invocation.names_command), settings);
}

}  // namespace conclave::cli
