#include "model/describe.h"

#include <cmath>
#include <optional>
#include <string>
#include <vector>

#include "model/common/size_limits.h"
#include "model/unused_settings.h"

namespace conclave::model {
namespace {

void RefuseUnimplemented(const Config& config) {
  for (const std::string_view key : {"mlp_bias", "use_bidirectional_attention"}) {
    if (config.Flag(key)) config.Refuse(key, "false");
  }
  if (!config.Flag("is_causal", true)) config.Refuse("is_causal", "true");
  for (const std::string_view key : {"attn_logit_softcapping", "final_logit_softcapping",
                                     "per_layer_config", "dual_chunk_attention_config"}) {
    if (config.IsSet(key)) config.Refuse(key, "none");
  }
}

Activation ReadActivation(const Family& family, const Config& config) {
  const std::string name =
      config.Text(family.activation_key).value_or(std::string(family.defaults.activation));
  if (name == "gelu_pytorch_tanh" || name == "gelu_new") return Activation::kGeluTanh;
  if (name != "silu" && name != "swish") {
    config.Refuse(family.activation_key, "silu or gelu_pytorch_tanh");
  }
  return Activation::kSilu;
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

StreamSpec ReadStreams(const Config& config) {
  return {.count = config.Integer("hc_mult", kStreams, 4),
          .iterations = config.Integer("hc_sinkhorn_iters", {1, 1000}, 20),
          .epsilon = static_cast<float>(config.Number("hc_eps", {0, 1}, 1e-6))};
}

ModelDescription DescribeTextModel(const Family& family, const Config& config, bool with_block) {
  const FamilyDefaults& defaults = family.defaults;
  RefuseUnimplemented(config);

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
  if (family.limits_gate) {
    model.gate_limit = static_cast<float>(config.Number("swiglu_limit", {0, kPositive.max}, 10));
  }
  if (family.has_streams) model.streams = ReadStreams(config);
  if (with_block) model.prediction_block = family.prediction_block;
  model.layers.resize(config.Integer("num_hidden_layers", kLayers, defaults.layers) +
                      (model.has_prediction_block() ? 1 : 0));
  DescribeAttention(family, config, model);
  WarnOfUnusedRopeKeys(config, model);
  DescribeMlps(family, config, model);
  return model;
}

}  // namespace

ModelDescription DescribeModel(const Family& family, const Config& config, bool with_block) {
  return DescribeTextModel(family, config.TextModel(), with_block);
}

bool MayTieHead(const Family& family, const Config& config) {
  constexpr std::string_view kKey = "tie_word_embeddings";
  return config.Flag(kKey, family.defaults.ties_head) || config.TextModel().Flag(kKey);
}

}  // namespace conclave::model
