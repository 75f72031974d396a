#include "model/describe.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "model/common/layer_lists.h"
#include "model/common/size_limits.h"
#include "model/unused_settings.h"

namespace conclave::model {
namespace {

void RefuseUnimplemented(const Family& family, const Config& config) {
  if (config.Flag("mlp_bias")) config.Refuse("mlp_bias", "false");
  if (!config.Flag("is_causal", true)) config.Refuse("is_causal", "true");
  std::vector<std::string_view> unset = {"attn_logit_softcapping", "dual_chunk_attention_config"};
  if (!family.may_cap_logits) unset.emplace_back("final_logit_softcapping");
  if (!family.has_global_heads) {
    unset.emplace_back("per_layer_config");
    constexpr std::string_view kBidirectional = "use_bidirectional_attention";
    if (config.Flag(kBidirectional)) config.Refuse(kBidirectional, "false");
  }
  for (const std::string_view key : unset) {
    if (config.IsSet(key)) config.Refuse(key, "none");
  }
  for (const auto& [key, value] : family.fixed_settings) config.Require(key, value);
}

Activation ReadActivation(const Family& family, const Config& config) {
  const std::string name =
      config.Text(family.activation_key).value_or(std::string(family.defaults.activation));
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name != "silu" && name != "swish") {
    config.Refuse(family.activation_key, "silu or gelu_pytorch_tanh");
  }
  return family.has_biased_experts ? Activation::kOffsetSwiglu : Activation::kSilu;
}

template <typename Spec>
void DescribeAttentionAs(const Family& family, const Config& config, ModelDescription& model) {
  const std::vector<Spec> specs =
      Spec::Read(family, config, static_cast<int>(model.layers.size()), model);
  for (size_t layer = 0; layer < specs.size(); ++layer)
    model.layers[layer].attention = specs[layer];
}

void DescribeAttention(const Family& family, const Config& config, ModelDescription& model) {
  switch (family.attention) {
    case AttentionKind::kGqa:
      return DescribeAttentionAs<GqaSpec>(family, config, model);
    case AttentionKind::kMla:
      return DescribeAttentionAs<MlaSpec>(family, config, model);
    case AttentionKind::kCompressed:
    case AttentionKind::kSharedCompressed:
      return DescribeAttentionAs<CompressedAttentionSpec>(family, config, model);
  }
}

void DescribeMlps(const Family& family, const Config& config, ModelDescription& model) {
  const std::vector<std::optional<MoeSpec>> moes =
      MoeSpec::Read(family, config, static_cast<int>(model.layers.size()), model);
  for (size_t layer = 0; layer < moes.size(); ++layer) {
    model.layers[layer].mlp =
        moes[layer] ? MlpSpec(*moes[layer]) : MlpSpec(DenseMlpSpec::Read(family, config));
  }
}

// Its layers take the place of attention.
void DescribeLinearAttention(const Family& family, const Config& config, ModelDescription& model) {
  const auto specs = LinearAttentionSpec::Read(family, config, model.main_layers());
  for (size_t layer = 0; layer < specs.size(); ++layer) {
    if (specs[layer]) model.layers[layer].attention = *specs[layer];
  }
}

void CheckFirstIndexer(const Config& config, const ModelDescription& model) {
  for (const LayerSpec& layer : model.layers) {
    const auto* mla = std::get_if<MlaSpec>(&layer.attention);
    if (mla == nullptr) continue;
    if (mla->indexer.reuses_choice)
      config.Reject("indexer_types", "full for the first sparse layer");
    return;
  }
}

void DescribeNgrams(const Family& family, const Config& config, ModelDescription& model) {
  auto specs = NgramEmbeddingSpec::Read(family, config, model.main_layers(), model);
  for (size_t layer = 0; layer < specs.size(); ++layer) {
    model.layers[layer].ngrams = std::move(specs[layer]);
  }
}

// Each layer's window reaches that much further back than the next one's.
LateLayers FindLateLayers(const ModelDescription& model) {
  LateLayers late = {.first = model.main_layers(), .reach = 1};
  for (; late.first > 0; --late.first) {
    const LayerSpec& layer = model.layers[late.first - 1];
    const auto* spec = std::get_if<CompressedAttentionSpec>(&layer.attention);
    if (spec == nullptr || !spec->shares_entries() || spec->sharing.is_source || layer.ngrams)
      break;
    late.reach += spec->window - 1;
  }
  return late.first < model.main_layers() ? late : LateLayers{};
}

StreamSpec ReadStreams(StreamKind kind, const Config& config) {
  if (kind == StreamKind::kNone) return {};
  if (kind == StreamKind::kGated) {
    return {.kind = kind,
            .count = config.Integer("hc_count", kStreams, 4),
            .gate_rank = config.Integer("hc_lowrank", kRanks, 320)};
  }
  return {.kind = kind,
          .count = config.Integer("hc_mult", kStreams, 4),
          .iterations = config.Integer("hc_sinkhorn_iters", {1, 1000}, 20),
          .epsilon = static_cast<float>(config.Number("hc_eps", {0, 1}, 1e-6))};
}

// V4-Flash-0731's num_nextn_predict_layers is wrong, but compress_ratios has an entry for each
// stage.
DsparkSpec ReadDspark(const Config& config, const ModelBasics& model, int layers) {
  constexpr std::string_view kTargets = "dspark_target_layer_ids";
  const auto listed = std::ssize(config.Integers("compress_ratios", {0, kPositions.max}));
  DsparkSpec spec = {
      .stages = listed > layers ? static_cast<int>(std::min<ptrdiff_t>(listed - layers, 8)) : 3,
      .block_rows = config.Integer("dspark_block_size", kDsparkRows, 5),
      .noise_token = config.Integer("dspark_noise_token_id", {0, model.vocabulary_size - 1.0}, -1),
      .markov_rank = config.Integer("dspark_markov_rank", kRanks, 256),
      .taps = ReadLayerNumbers(config, kTargets, layers)};
  if (spec.noise_token < 0) config.Reject("dspark_noise_token_id", "the token that fills a block");
  if (spec.taps.empty() || spec.taps.size() > 8) {
    config.Reject(kTargets, "from 1 to 8 layers, which DSpark reads");
  }
  // V4's reads their outputs.
  for (int& tap : spec.taps) tap += model.streams.kind == StreamKind::kLagging ? 0 : 1;
  return spec;
}

ModelDescription DescribeTextModel(const Family& family, const Config& config,
                                   PredictionBlock block) {
  const FamilyDefaults& defaults = family.defaults;
  RefuseUnimplemented(family, config);

  ModelDescription model = {
      {.family = std::string(family.name),
       .vocabulary_size = config.Integer("vocab_size", kVocabularySizes, defaults.vocabulary_size),
       .hidden_size = config.Integer("hidden_size", kWidths, defaults.hidden_size),
       .norm_epsilon =
           static_cast<float>(config.Number("rms_norm_eps", {0, 1}, defaults.norm_epsilon)),
       .norm_offset = family.norm_offset,
       .activation = ReadActivation(family, config),
       .has_outlier_keys = family.has_outlier_keys,
       .names = family.names}};
  if (family.scales_embedding) {
    model.embedding_scale = static_cast<float>(std::sqrt(model.hidden_size));
  }
  if (family.has_multipliers) {
    model.embedding_scale = static_cast<float>(config.Number("embedding_multiplier", kPositive, 1));
    model.residual_scale = static_cast<float>(config.Number("residual_multiplier", kPositive, 1));
    model.logit_scale = static_cast<float>(1 / config.Number("logits_scaling", kPositive, 1));
  }
  if (defaults.gate_limit != 0) {
    model.gate_limit =
        static_cast<float>(config.Number("swiglu_limit", {0, kPositive.max}, defaults.gate_limit));
  }
  if (family.may_cap_logits) {
    model.logit_cap =
        static_cast<float>(config.OptionalNumber("final_logit_softcapping", kPositive).value_or(0));
  }
  model.scales_layers = family.scales_layers;
  model.streams = ReadStreams(family.streams, config);
  const int layers = config.Integer("num_hidden_layers", kLayers, defaults.layers);
  model.prediction_block = block;
  if (model.has_dspark()) model.dspark = ReadDspark(config, model, layers);
  model.layers.resize(layers + model.draft_layers());
  DescribeAttention(family, config, model);
  DescribeLinearAttention(family, config, model);
  CheckFirstIndexer(config, model);
  WarnOfUnusedRopeKeys(config, model);
  DescribeMlps(family, config, model);
  DescribeNgrams(family, config, model);
  model.late_layers = FindLateLayers(model);
  return model;
}

}  // namespace

ModelDescription DescribeModel(const Family& family, const Config& config, PredictionBlock block) {
  return DescribeTextModel(family, config.TextModel(), block);
}

bool MayTieHead(const Family& family, const Config& config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return config.Flag(kKey, family.defaults.ties_head) || config.TextModel().Flag(kKey);
}

}  // namespace conclave::model
