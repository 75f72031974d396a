#include "model/describe_latents.h"

#include <bit>
#include <cmath>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <fmt/core.h>

#include "model/rope.h"
#include "model/size_limits.h"

namespace conclave::model {
namespace {

constexpr std::string_view kIndexed = "compressed_sparse_attention";
constexpr std::string_view kUnindexed = "heavily_compressed_attention";

// What both forms have in common.
AttentionSpec ReadHeads(const Family& family, const Config& config) {
  if (config.Flag("attention_bias")) config.Refuse("attention_bias", "false");
  return {.heads = config.Integer("num_attention_heads", kHeads, family.defaults.heads),
          .kv_heads = 1};
}

int ReadMaxPositions(const Family& family, const Config& config) {
  return config.Integer("max_position_embeddings", kPositions, family.defaults.max_positions);
}

// Returns a usable size even after a fault.
int CheckRotarySize(const Config& config, std::string_view key, int size, int most) {
  if (size >= 2 && size <= most && size % 2 == 0) return size;
  config.Reject(key, fmt::format("an even number of rotary channels up to {} (it works out as {})",
                                 most, size));
  return 2;
}

int ReadCompressedRotarySize(const Config& config, int head_size) {
  constexpr std::string_view kShare = "partial_rotary_factor";
  constexpr std::string_view kSize = "qk_rope_head_dim";
  if (const std::optional<double> share = config.OptionalNumber(kShare, {0, 1})) {
    const auto size = static_cast<int>(head_size * *share);
    if (config.OptionalInteger(kSize, kHeadSizes).value_or(size) != size) {
      config.Warn(kSize, "and is not used: partial_rotary_factor is");
    }
    return CheckRotarySize(config, kShare, size, head_size);
  }
  return CheckRotarySize(config, kSize, config.Integer(kSize, kHeadSizes, head_size / 8),
                         head_size);
}

// In transformers' terms. Either list may go on, for the draft blocks.
std::vector<std::string> ReadLayerTypes(const Config& config, int layers) {
  std::vector<std::string> types = config.Texts("layer_types");
  const std::string_view key = types.empty() ? "compress_ratios" : "layer_types";
  if (types.empty()) {
    for (const int ratio : config.Integers(key, {0, kPositions.max})) {
      if (ratio != 0 && ratio != 4 && ratio != 128) config.Refuse(key, "only 0, 4 and 128");
      types.emplace_back(ratio == 0 ? kSlidingAttention : ratio == 4 ? kIndexed : kUnindexed);
    }
  }
  if (!types.empty() && std::ssize(types) < layers) {
    config.Reject(key, fmt::format("an entry for each of {} layers", layers));
  }
  for (auto layer = std::ssize(types); layer < layers; ++layer) {
    types.emplace_back(layer > 2 && layer % 2 == 1 ? kIndexed : kUnindexed);
  }
  return types;
}

int ReadRatio(const Config& config, std::string_view layer_type) {
  const bool is_indexed = layer_type == kIndexed;
  const std::string_view old_key = is_indexed ? "compress_rate_csa" : "compress_rate_hca";
  const Config holder = config.IsSet(old_key) ? config : config.Section("compress_rates");
  const std::string_view key = config.IsSet(old_key) ? old_key : layer_type;
  const int ratio = holder.Integer(key, {2, 1024}, is_indexed ? 4 : 128);
  if (!std::has_single_bit(static_cast<unsigned>(ratio))) holder.Refuse(key, "a power of two");
  return ratio;
}

IndexerSpec ReadIndexer(const Config& config, int rotary_size) {
  const IndexerSpec indexer = {.heads = config.Integer("index_n_heads", kHeads, 64),
                               .head_size = config.Integer("index_head_dim", kHeadSizes, 128),
                               .chosen_entries = config.Integer("index_topk", kRanks, 512)};
  if (indexer.head_size < rotary_size) {
    config.Reject("index_head_dim", fmt::format("at least the {} rotary channels", rotary_size));
  }
  return indexer;
}

// That of a layer with only its window, but for its rope.
AttentionSpec ReadWindowAttention(const Family& family, const Config& config, float norm_epsilon) {
  AttentionSpec attention = ReadHeads(family, config);
  if (config.OptionalInteger("num_key_value_heads", kHeads).value_or(1) != 1) {
    config.Refuse("num_key_value_heads", "1");
  }
  attention.head_size = config.Integer("head_dim", kHeadSizes, family.defaults.head_size);
  attention.score_scale = static_cast<float>(1 / std::sqrt(attention.head_size));
  attention.window = config.Integer("sliding_window", kRanks, family.defaults.window);

  const CompressionSpec compression = {.output_groups = config.Integer("o_groups", kHeads, 8),
                                       .output_rank = config.Integer("o_lora_rank", kRanks, 1024)};
  if (const int width = attention.heads * attention.head_size;
      width % compression.output_groups != 0) {
    config.Reject("o_groups", fmt::format("a divisor of the {} channels of all heads", width));
  }
  attention.latent = {.query_rank = config.Integer("q_lora_rank", kRanks, 1024),
                      .rotary_size = ReadCompressedRotarySize(config, attention.head_size),
                      .norm_epsilon = norm_epsilon,
                      .form = compression};
  return attention;
}

}  // namespace

void DescribeExpandedAttention(const Family& family, const Config& config,
                               ModelDescription& model) {
  constexpr std::string_view kRotary = "qk_rope_head_dim";
  const int rotary_size = CheckRotarySize(config, kRotary, config.Integer(kRotary, kHeadSizes, 64),
                                          static_cast<int>(kHeadSizes.max));
  const ExpansionSpec expansion = {.key_size = config.Integer("qk_nope_head_dim", kHeadSizes, 128),
                                   .value_size = config.Integer("v_head_dim", kHeadSizes, 128)};
  Rope rope =
      ReadRope(family, config, {kFullAttention, rotary_size, ReadMaxPositions(family, config)});
  if (!config.Flag("rope_interleave", true)) rope.spec.pairing = RotaryPairing::kHalves;

  AttentionSpec attention = ReadHeads(family, config);
  attention.head_size = config.Integer("kv_lora_rank", kHeadSizes, 512) + rotary_size;
  attention.score_scale =
      static_cast<float>(rope.score_gain / std::sqrt(expansion.key_size + rotary_size));
  attention.rope = AddRope(rope, model);
  attention.latent = {
      .query_rank = config.IsNull("q_lora_rank") ? 0 : config.Integer("q_lora_rank", kRanks, 1536),
      .rotary_size = rotary_size,
      .norm_epsilon = 1e-6F,  // as in DeepSeek's code, whatever rms_norm_eps says
      .form = expansion};
  for (LayerSpec& layer : model.layers) layer.attention = attention;
}

void DescribeCompressedAttention(const Family& family, const Config& config,
                                 ModelDescription& model) {
  AttentionSpec common = ReadWindowAttention(family, config, model.norm_epsilon);
  const auto add_rope = [&](std::string_view type) {
    const RopeContext context = {type, common.latent->rotary_size,
                                 ReadMaxPositions(family, config)};
    return AddRope(ReadCompressedRope(config, context), model);
  };
  // It is rope 0 even if no layer has it, since a draft block does.
  common.rope = add_rope(kWindowRope);
  const int compressor_rope = add_rope(kCompressorRope);

  for (LayerSpec& layer : model.layers) layer.attention = common;
  const std::vector<std::string> types = ReadLayerTypes(config, model.main_layers());
  for (int layer = 0; layer < model.main_layers(); ++layer) {
    AttentionSpec& attention = model.layers[layer].attention;
    const std::string& type = types[layer];
    if (type == kIndexed || type == kUnindexed) {
      auto& compression = std::get<CompressionSpec>(attention.latent->form);
      attention.rope = compressor_rope;
      compression.ratio = ReadRatio(config, type);
      if (type == kIndexed) compression.indexer = ReadIndexer(config, common.latent->rotary_size);
    } else if (type != kSlidingAttention) {
      config.Refuse("layer_types",
                    fmt::format("only {}, {} and {}", kSlidingAttention, kIndexed, kUnindexed));
    }
  }
}

}  // namespace conclave::model
