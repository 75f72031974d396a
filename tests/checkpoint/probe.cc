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
#include "model/model_tensors.h"

namespace conclave::checkpoint {
namespace {

Json DescribeLayer(const model::ModelDescription& model, const model::LayerSpec& layer) {
  const auto& attention = std::get<model::GqaSpec>(layer.attention);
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

// Every weight that the description calls for, under a name such as "1.up.4".
std::vector<std::pair<std::string, model::WeightId>> Weights(const Checkpoint& checkpoint) {
  std::vector<std::pair<std::string, model::WeightId>> weights;
  const model::ModelTensors tensors(checkpoint.model(), checkpoint.ties_head());
  for (const auto& [id, spec, copies] : tensors.entries()) {
    const std::string name = id.layer < 0 ? id.role : fmt::format("{}.{}", id.layer, id.role);
    if (id.expert < 0) weights.emplace_back(name, id);
    for (int expert = 0; id.expert == 0 && expert < copies; ++expert) {
      weights.push_back({fmt::format("{}.{}", name, expert), {id.role, id.layer, expert}});
    }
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
