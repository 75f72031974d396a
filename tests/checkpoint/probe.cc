// Shows the Python tests what the checkpoint library sees.
//
//   checkpoint_probe open FOLDER        the description, as JSON
//   checkpoint_probe describe FOLDER    the same with each weight's hash
//   checkpoint_probe locate MODEL REVISION [BYTES]    downloads, and cancels once BYTES are done

#include <cstdio>
#include <string>
#include <string_view>
#include <vector>

#include <nlohmann/json.hpp>

#include "base/digest.h"
#include "base/json.h"
#include "base/status.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/hub.h"

namespace conclave::checkpoint {
namespace {

Json DescribeLayer(const model::ModelDescription& model, const model::LayerSpec& layer) {
  const model::AttentionSpec& attention = layer.attention;
  Json described = {{"heads", attention.heads},
                    {"kv_heads", attention.kv_heads},
                    {"head_size", attention.head_size},
                    {"score_scale", attention.score_scale},
                    {"window", attention.window},
                    {"inverse_frequencies", model.ropes[attention.rope].inverse_frequencies},
                    {"rope_scale", model.ropes[attention.rope].scale}};
  if (const model::MoeSpec* moe = layer.moe()) {
    described["experts_per_token"] = moe->experts_per_token;
    described["renormalizes"] = moe->routing.renormalizes;
    described["routed_scale"] = moe->routing.scale;
    described["groups"] = {moe->routing.groups, moe->routing.kept_groups};
  }
  return described;
}

struct LayerPart {
  std::string_view name;
  model::Role role;
  bool is_present = true;
};

std::vector<LayerPart> PartsBesideTheMlp(const model::LayerSpec& layer) {
  const model::AttentionSpec& attention = layer.attention;
  return {{"attention_norm", model::Role::kAttentionNorm},
          {"q", model::Role::kQuery},
          {"k", model::Role::kKey},
          {"v", model::Role::kValue},
          {"o", model::Role::kOutput},
          {"q_bias", model::Role::kQueryBias, attention.has_biases},
          {"k_bias", model::Role::kKeyBias, attention.has_biases},
          {"v_bias", model::Role::kValueBias, attention.has_biases},
          {"o_bias", model::Role::kOutputBias, attention.has_output_bias},
          {"q_norm", model::Role::kQueryNorm, attention.normalizes_heads},
          {"k_norm", model::Role::kKeyNorm, attention.normalizes_heads},
          {"attention_output_norm", model::Role::kAttentionOutputNorm, attention.normalizes_output},
          {"mlp_norm", model::Role::kMlpNorm},
          {"mlp_output_norm", model::Role::kMlpOutputNorm, layer.normalizes_mlp_output()},
          {"router", model::Role::kRouter, layer.moe() != nullptr},
          {"router_bias", model::Role::kRouterBias,
           layer.moe() != nullptr && layer.moe()->has_router_bias}};
}

// Every weight that the description calls for, under a name such as "1.up.4".
std::vector<std::pair<std::string, model::WeightId>> Weights(const Checkpoint& checkpoint) {
  std::vector<std::pair<std::string, model::WeightId>> weights = {
      {"embedding", {model::Role::kEmbedding}}, {"final_norm", {model::Role::kFinalNorm}}};
  if (!checkpoint.ties_head()) weights.push_back({"head", {model::Role::kHead}});
  for (int layer = 0; const model::LayerSpec& spec : checkpoint.model().layers) {
    const auto add = [&](std::string_view name, model::Role role,
                         int expert = model::WeightId::kNone) {
      const std::string suffix = expert == model::WeightId::kNone ? "" : fmt::format(".{}", expert);
      weights.push_back({fmt::format("{}.{}{}", layer, name, suffix), {role, layer, expert}});
    };
    for (const LayerPart& part : PartsBesideTheMlp(spec)) {
      if (part.is_present) add(part.name, part.role);
    }
    const int experts = spec.moe() != nullptr ? spec.moe()->experts : 0;
    for (int expert = spec.dense_width() > 0 ? model::WeightId::kNone : 0; expert < experts;
         ++expert) {
      add("gate", model::Role::kGate, expert);
      add("up", model::Role::kUp, expert);
      add("down", model::Role::kDown, expert);
    }
    ++layer;
  }
  return weights;
}

absl::StatusOr<Json> Describe(const std::string& folder, bool reads_weights) {
  ASSIGN_OR_RETURN(const auto checkpoint, Checkpoint::Open(folder));
  const model::ModelDescription& model = checkpoint->model();
  Json described = {{"family", model.family},
                    {"max_positions", model.max_positions},
                    {"norm_epsilon", model.norm_epsilon},
                    {"embedding_scale", model.embedding_scale},
                    {"residual_scale", model.residual_scale},
                    {"logit_scale", model.logit_scale},
                    {"end_tokens", checkpoint->end_tokens()},
                    {"bytes", checkpoint->replicated_bytes() + checkpoint->expert_bytes()},
                    {"warnings", checkpoint->warnings()},
                    {"notices", checkpoint->notices()},
                    {"fingerprint", checkpoint->fingerprint()}};
  for (const model::LayerSpec& layer : model.layers) {
    described["layers"].push_back(DescribeLayer(model, layer));
  }
  if (!reads_weights) return described;

  HostMatrix matrix;
  for (const auto& [name, id] : Weights(*checkpoint)) {
    RETURN_IF_ERROR(checkpoint->ReadMatrix(id, matrix));
    Digest digest(Digest::Algorithm::kSha256);
    digest.Add({reinterpret_cast<const char*>(matrix.values.data()), matrix.values.size()});
    described["weights"][name] = digest.Finish();
  }
  return described;
}

absl::StatusOr<Json> Locate(const std::string& model, const std::string& revision,
                            uint64_t cancel_bytes) {
  Json reports = Json::array();
  const auto on_progress = [&](const DownloadProgress& progress) {
    reports.push_back({progress.file, progress.done_bytes, progress.total_bytes});
    return progress.done_bytes < cancel_bytes;
  };
  ASSIGN_OR_RETURN(const LocatedModel located, LocateModel(model, revision, on_progress));
  return Json{
      {"folder", located.folder.string()}, {"commit", located.commit}, {"progress", reports}};
}

absl::StatusOr<Json> Run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 2 && arguments[0] == "open") return Describe(arguments[1], false);
  if (arguments.size() == 2 && arguments[0] == "describe") return Describe(arguments[1], true);
  if (arguments.size() >= 3 && arguments[0] == "locate") {
    return Locate(arguments[1], arguments[2],
                  arguments.size() > 3 ? std::stoull(arguments[3]) : UINT64_MAX);
  }
  return InvalidArgument("unknown command");
}

}  // namespace
}  // namespace conclave::checkpoint

int main(int argc, char** argv) {
  const auto result = conclave::checkpoint::Run({argv + 1, argv + argc});
  if (!result.ok()) {
    fmt::print(stderr, "{}\n", conclave::Message(result.status()));
    return 1;
  }
  // The last line, after anything that the library has logged.
  std::puts(result->dump().c_str());
}
