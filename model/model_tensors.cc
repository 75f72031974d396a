#include "model/model_tensors.h"

#include <algorithm>
#include <string>
#include <utility>
#include <variant>

#include "base/status.h"

namespace conclave::model {
namespace {

// What checkpoints call the weights around one place.
struct PlaceNames {
  Spellings norm;
  Spellings output_norm;
  // Of a hyper-connection: DeepSeek's name and transformers'.
  std::string own;
  std::string usual;
  std::string gated;
};

void DeclareHyperConnection(const std::string& place, const PlaceNames& names,
                            const ModelBasics& model, TensorList& list) {
  const int streams = model.streams.count;
  const std::string& own = names.own;
  const std::string& usual = names.usual;
  // A weight for each stream on the way in, another on the way out, and one for each pair.
  const bool only_reads = place == kFinalPlace;
  const int outputs = only_reads ? streams : streams * (2 + streams);
  list.Add(place + "_mix", TensorKind::kValues, outputs, streams * model.hidden_size,
           {own + "fn", usual + "fn"});
  list.Vector(place + "_mix_bases", outputs, {own + "base", usual + "base"});
  list.Vector(place + "_mix_scales", only_reads ? 1 : 3, {own + "scale", usual + "scale"});
}

void DeclareGatedStreams(const std::string& place, const std::string& module,
                         const ModelBasics& model, TensorList& list) {
  const int streams = model.streams.count;
  const int rank = model.streams.gate_rank;
  const int values = streams * model.hidden_size;
  list.Norm(place + "_streams_norm", values, {module + "hc_norm"});
  list.FloatMatrix(place + "_mix_down", rank, values, {module + "input_mix_weight_down"});
  list.FloatMatrix(place + "_mix_up", values, rank, {module + "input_mix_weight_up"});
  if (place == kFinalPlace) return;
  list.FloatMatrix(place + "_mix_back", streams, values, {module + "block_inject_weight"});
}

void DeclareNorms(const std::string& place, const PlaceNames& names, const ModelBasics& model,
                  TensorList& list) {
  if (model.streams.kind == StreamKind::kGated) return;
  list.Norm(place + "_norm", model.hidden_size, names.norm);
  if (names.output_norm.front().empty()) return;
  list.Norm(place + "_output_norm", model.hidden_size, names.output_norm);
}

void DeclareConnection(const std::string& place, const PlaceNames& names, StreamKind kind,
                       const ModelBasics& model, TensorList& list) {
  if (kind == StreamKind::kGated) {
    DeclareGatedStreams(place, names.gated, model, list);
  } else if (kind == StreamKind::kHyper || (kind != StreamKind::kNone && place != kFinalPlace)) {
    DeclareHyperConnection(place, names, model, list);
  }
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
  const LayerSpec& spec = model.layers[layer];
  TensorList list = {.part = "n-grams"};
  if (spec.ngrams) spec.ngrams->Declare(model, list);
  const auto declare = [&](const char* place, const PlaceNames& around, const auto& sublayer) {
    list.part = place;
    DeclareNorms(place, around, model, list);
    std::visit([&](const auto& each) { each.Declare(model, list); }, sublayer);
    DeclareConnection(place, around, model.StreamsOf(layer >= model.main_layers()), model, list);
  };
  declare(kAttentionPlace,
          {names.attention_norm, names.attention_output_norm, "hc_attn_", "attn_hc.",
           "attn_hyper_connection."},
          spec.attention);
  declare(kMlpPlace,
          {names.mlp_norm, names.mlp_output_norm, "hc_ffn_", "ffn_hc.", "mlp_hyper_connection."},
          spec.mlp);
  if (model.scales_layers) list.Vector("mlp_residual_scale", 1, {"layer_scalar"});
  return list;
}

TensorList FinalTensors(const ModelBasics& model, bool of_drafter) {
  const PlaceNames names = {{"norm"}, {}, "hc_head_", "hc_head.hc_", "hyper_connection_mixer."};
  TensorList list = {.part = "head"};
  DeclareNorms(kFinalPlace, names, model, list);
  DeclareConnection(kFinalPlace, names, model.StreamsOf(of_drafter), model, list);
  if (!of_drafter && model.streams.kind == StreamKind::kLagging) {
    std::vector<float> first_stream(model.streams.count);
    first_stream.front() = 1;
    list.AddConstant("first_stream_weights", first_stream);
  }
  if (of_drafter && model.has_dspark()) {
    const int rank = model.dspark.markov_rank;
    list.FloatMatrix("markov_embedding", model.vocabulary_size, rank,
                     {"markov_head.embed", "markov_head.markov_w1"});
    list.FloatMatrix("markov_head", model.vocabulary_size, rank,
                     {"markov_head.head", "markov_head.markov_w2"});
  }
  return list;
}

TensorList BlockInputTensors(const ModelBasics& model) {
  const int hidden = model.hidden_size;
  TensorList list = {.part = "MTP input"};
  if (model.has_dspark()) {
    const int taps = static_cast<int>(model.dspark.taps.size());
    list.Matrix("dspark_input", hidden, taps * hidden, {"main_proj"}).part = "DSpark input";
    list.Norm("dspark_input_norm", hidden, {"main_norm"});
    return list;
  }
  const bool is_qwen = model.names.block_place == BlockPlace::kModule;
  const auto name = [&](std::string_view usual, std::string_view qwen) {
    return Spellings{is_qwen ? qwen : usual};
  };
  const bool norms_all_streams = model.streams.kind == StreamKind::kGated;
  list.Norm("mtp_token_norm", hidden, name("enorm", "pre_fc_norm_embedding"));
  list.Norm("mtp_state_norm", norms_all_streams ? model.streams.count * hidden : hidden,
            name("hnorm", "pre_fc_norm_hidden"));
  if (model.prediction_block == PredictionBlock::kConcatenated) {
    list.FloatMatrix("mtp_input", hidden, 2 * hidden, name("eh_proj", "fc"));
    return list;
  }
  list.FloatMatrix("mtp_token_input", hidden, hidden, name("e_proj", "fc_embedding"))
      .is_usually_quantized = !is_qwen;
  list.FloatMatrix("mtp_state_input", hidden, hidden, name("h_proj", "fc_hidden"))
      .is_usually_quantized = !is_qwen;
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
    add(FinalTensors(model, /*of_drafter=*/true), static_cast<int>(model.layers.size()) - 1);
  }
}

const TensorSpec& ModelTensors::Find(const WeightId& id) const {
  return entries_[places_.at({id.role, id.layer, std::min(id.expert, 0)})].spec;
}

void ModelTensors::Add(const TensorList& list, int layer, int hidden_size) {
  for (const TensorSpec& spec : list.tensors) Add({{spec.role, layer}, spec});
  for (const auto& [role, bytes] : list.constants) constants_[{role, layer}] = bytes;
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
