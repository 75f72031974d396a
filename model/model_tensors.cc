#include "model/model_tensors.h"

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "base/status.h"

namespace conclave::model {
namespace {

// Only DeepSeek V4 has hyper-connections. `own` and `usual` are its name and transformers'.
void DeclareConnection(const std::string& place, const std::string& own, const std::string& usual,
                       const ModelBasics& model, TensorList& list) {
  const int streams = model.streams.count;
  if (streams == 0) return;
  // A weight for each stream on the way in, another on the way out, and one for each pair.
  const bool only_reads = place == kFinalPlace;
  const int outputs = only_reads ? streams : streams * (2 + streams);
  list.Add(place + "_mix", TensorKind::kValues, outputs, streams * model.hidden_size,
           {own + "fn", usual + "fn"});
  list.Vector(place + "_mix_bases", outputs, {own + "base", usual + "base"});
  list.Vector(place + "_mix_scales", only_reads ? 1 : 3, {own + "scale", usual + "scale"});
}

void DeclareNorms(const std::string& place, const Spellings& input, const Spellings& output,
                  const ModelBasics& model, TensorList& list) {
  list.Norm(place + "_norm", model.hidden_size, input);
  if (!output.front().empty()) list.Norm(place + "_output_norm", model.hidden_size, output);
}

}  // namespace

TensorList VocabularyTensors(const ModelBasics& model) {
  TensorList list;
  list.FloatMatrix(kEmbedding, model.vocabulary_size, model.hidden_size, model.names.embedding)
      .part = "embedding";
  list.FloatMatrix(kHead, model.vocabulary_size, model.hidden_size, model.names.head).part = "head";
  return list;
}

TensorList LayerTensors(const ModelDescription& model, int layer) {
  const TensorNames& names = model.names;
  TensorList list = {.part = "attention"};
  const auto declare = [&](const auto& spec) { spec.Declare(model, list); };
  DeclareNorms(kAttentionPlace, names.attention_norm, names.attention_output_norm, model, list);
  std::visit(declare, model.layers[layer].attention);
  DeclareConnection(kAttentionPlace, "hc_attn_", "attn_hc.", model, list);

  list.part = "mlp";
  DeclareNorms(kMlpPlace, names.mlp_norm, names.mlp_output_norm, model, list);
  std::visit(declare, model.layers[layer].mlp);
  DeclareConnection(kMlpPlace, "hc_ffn_", "ffn_hc.", model, list);
  return list;
}

TensorList FinalTensors(const ModelBasics& model) {
  TensorList list = {.part = "head"};
  DeclareNorms(kFinalPlace, {"norm"}, {}, model, list);
  DeclareConnection(kFinalPlace, "hc_head_", "hc_head.hc_", model, list);
  return list;
}

TensorList BlockInputTensors(const ModelBasics& model) {
  const int hidden = model.hidden_size;
  TensorList list = {.part = "MTP input"};
  list.Norm("mtp_token_norm", hidden, {"enorm"});
  list.Norm("mtp_state_norm", hidden, {"hnorm"});
  if (model.prediction_block == PredictionBlock::kConcatenated) {
    list.FloatMatrix("mtp_input", hidden, 2 * hidden, {"eh_proj"});
  } else {
    list.Matrix("mtp_token_input", hidden, hidden, {"e_proj"});
    list.Matrix("mtp_state_input", hidden, hidden, {"h_proj"});
  }
  return list;
}

ModelTensors::ModelTensors(const ModelDescription& model, bool ties_head) {
  const auto add = [&](const TensorList& list, int layer = WeightId::kNone) {
    Add(list, layer, model.hidden_size);
  };
  TensorList vocabulary = VocabularyTensors(model);
  if (ties_head) vocabulary.tensors.pop_back();
  add(vocabulary);
  add(FinalTensors(model));
  for (int layer = 0; layer < std::ssize(model.layers); ++layer)
    add(LayerTensors(model, layer), layer);
  if (model.has_prediction_block()) {
    add(BlockInputTensors(model), model.main_layers());
    add(FinalTensors(model), model.main_layers());
  }
}

const TensorSpec& ModelTensors::Find(const WeightId& id) const {
  return entries_[places_.at({id.role, id.layer, std::min(id.expert, 0)})].spec;
}

void ModelTensors::Add(const TensorList& list, int layer, int hidden_size) {
  for (const TensorSpec& spec : list.tensors) Add({{spec.role, layer}, spec});
  for (const auto& [width, experts, spellings, part] : list.mlps) {
    const MlpNames& names = spellings.front();
    const std::string prefix =
        std::string(names.prefix) + (experts > 0 && !names.is_fused() ? "0." : "");
    const auto name = [&](std::string_view projection) { return prefix + std::string(projection); };
    TensorList matrices = {.part = part};
    matrices.Matrix(kGate, width, hidden_size, {name(names.gate)});
    matrices.Matrix(kUp, width, hidden_size, {name(names.is_fused() ? names.gate : names.up)});
    matrices.Matrix(kDown, hidden_size, width, {name(names.down)});
    for (const TensorSpec& spec : matrices.tensors) {
      Add({{spec.role, layer, experts > 0 ? 0 : WeightId::kNone}, spec, std::max(experts, 1)});
    }
  }
}

void ModelTensors::Add(Entry entry) {
  const bool is_new = places_.emplace(entry.id, entries_.size()).second;
  CONCLAVE_CHECK(is_new);
  entries_.push_back(std::move(entry));
}

}  // namespace conclave::model
