#include "model/sublayers/compressed_attention.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <span>
#include <string>

#include <fmt/core.h>

#include "model/common/layer_lists.h"
#include "model/common/rope.h"
#include "model/common/size_limits.h"
#include "model/sublayers/shared_entries.h"

namespace conclave::model {
namespace {

constexpr std::string_view kIndexed = "compressed_sparse_attention";
constexpr std::string_view kUnindexed = "heavily_compressed_attention";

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
  return ReadPowerOfTwo(holder, key, {2, kRatios.max}, is_indexed ? 4 : 128);
}

IndexerSpec ReadIndexer(const Family& family, const Config& config, int rotary_size) {
  const IndexerSpec indexer = {
      .heads = config.Integer("index_n_heads", kHeads, family.defaults.index_heads),
      .head_size = config.Integer("index_head_dim", kHeadSizes, 128),
      .chosen_entries = config.Integer("index_topk", kRanks, 512)};
  if (indexer.head_size < rotary_size) {
    config.Reject("index_head_dim", fmt::format("at least the {} rotary channels", rotary_size));
  }
  return indexer;
}

// That of a layer with only its window, but for its rope.
CompressedAttentionSpec ReadWindowAttention(const Family& family, const Config& config) {
  if (config.Flag("attention_bias")) config.Refuse("attention_bias", "false");
  if (config.OptionalInteger("num_key_value_heads", kHeads).value_or(1) != 1) {
    config.Refuse("num_key_value_heads", "1");
  }
  const int head_size = config.Integer("head_dim", kHeadSizes, family.defaults.head_size);
  const bool shares = family.attention == AttentionKind::kSharedCompressed;
  const CompressedAttentionSpec spec = {
      .heads = config.Integer("num_attention_heads", kHeads, family.defaults.heads),
      .head_size = head_size,
      .rotary_size = ReadCompressedRotarySize(config, head_size),
      .query_rank = config.Integer("q_lora_rank", kRanks, family.defaults.query_rank),
      .score_scale = static_cast<float>(1 / std::sqrt(head_size)),
      .window = config.Integer("sliding_window", kRanks, family.defaults.window),
      .output_groups = config.Integer("o_groups", kHeads, 8),
      .output_rank = config.Integer("o_lora_rank", kRanks, 1024),
      .norms_query_heads = !shares,
      .is_microscaled = shares};
  if (const int width = spec.heads * head_size; width % spec.output_groups != 0) {
    config.Reject("o_groups", fmt::format("a divisor of the {} channels of all heads", width));
  }
  return spec;
}

// `own` and `usual` are what DeepSeek and transformers call the compressor.
void DeclareCompressor(const std::string& role, const std::string& own, const std::string& usual,
                       const CompressedAttentionSpec& spec, int entry_width, int hidden,
                       TensorList& list) {
  const int width = entry_width * spec.runs_per_entry();
  list.FloatMatrix(role + "_values", width, hidden, {own + "wkv", usual + "kv_proj"});
  list.FloatMatrix(role + "_gates", width, hidden, {own + "wgate", usual + "gate_proj"});
  list.Add(role + "_position_bias", TensorKind::kValues, spec.ratio, width,
           {own + "ape", usual + "position_bias"});
  list.Norm(role + "_norm", entry_width, {own + "norm", usual + "kv_norm"});
}

void AddCompressorStores(const std::string& role, const CompressedAttentionSpec& spec,
                         LatentRowFormat entry, std::vector<StoreSpec>& stores) {
  stores.push_back({role, entry.bytes(), entry, spec.ratio});
  const int runs = spec.runs_per_entry();
  for (const char* suffix : {"_values", "_gates"}) {
    stores.push_back(
        StoreSpec::Carried(role + suffix, entry.width * runs, spec.ratio * runs, spec.ratio));
  }
}

}  // namespace

std::vector<CompressedAttentionSpec> CompressedAttentionSpec::Read(const Family& family,
                                                                   const Config& config, int layers,
                                                                   ModelBasics& model) {
  CompressedAttentionSpec common = ReadWindowAttention(family, config);
  const auto add_rope = [&](std::string_view type) {
    const RopeContext context = {type, common.rotary_size, ReadMaxPositions(family, config)};
    return AddRope(ReadCompressedRope(config, context), model);
  };
  // It is rope 0 even if no layer has it, since an MTP block does.
  common.rope = add_rope(kWindowRope);
  const int compressor_rope = add_rope(kCompressorRope);

  std::vector<CompressedAttentionSpec> specs(layers, common);
  const int main_layers = layers - model.draft_layers();
  for (int layer = main_layers; layer < layers; ++layer) {
    specs[layer].block_rows = model.dspark.block_rows;
  }
  if (family.attention == AttentionKind::kSharedCompressed) {
    ReadSharedEntries(config, ReadIndexer(family, config, common.rotary_size), compressor_rope,
                      std::span(specs).first(main_layers), model);
    return specs;
  }
  const std::vector<std::string> types = ReadLayerTypes(config, main_layers);
  for (int layer = 0; layer < main_layers; ++layer) {
    CompressedAttentionSpec& spec = specs[layer];
    const std::string& type = types[layer];
    if (type == kIndexed || type == kUnindexed) {
      spec.rope = compressor_rope;
      spec.ratio = ReadRatio(config, type);
      if (type == kIndexed) spec.indexer = ReadIndexer(family, config, common.rotary_size);
    } else if (type != kSlidingAttention) {
      config.Refuse("layer_types",
                    fmt::format("only {}, {} and {}", kSlidingAttention, kIndexed, kUnindexed));
    }
  }
  return specs;
}

// DeepSeek's own names, and then transformers'. Its save_pretrained writes a mixture, and one more.
void CompressedAttentionSpec::Declare(const ModelBasics& model, TensorList& list) const {
  const int hidden = model.hidden_size;
  const int queries = heads * head_size;
  const int outputs = output_groups * output_rank;
  list.Matrix("q_down", query_rank, hidden, {"attn.wq_a", "self_attn.q_a_proj"});
  list.Norm("q_down_norm", query_rank, {"attn.q_norm", "self_attn.q_a_norm"});
  list.Matrix("q", queries, query_rank, {"attn.wq_b", "self_attn.q_b_proj"});
  list.Matrix("latent", head_size, hidden, {"attn.wkv", "self_attn.kv_proj"});
  list.Norm("latent_norm", head_size, {"attn.kv_norm", "self_attn.kv_norm", "attn.norm"});
  list.Vector("sinks", heads, {"attn.attn_sink", "self_attn.sinks"});
  list.Matrix("o_down", outputs, queries / output_groups, {"attn.wo_a", "self_attn.o_a_proj"})
      .cuts = {{"o_groups", {output_groups, 0, output_rank, output_rank}}};
  list.Matrix("o", hidden, outputs, {"attn.wo_b", "self_attn.o_b_proj"});
  if (sharing.is_source) DeclareSharedEntries(*this, hidden, list);
  if (ratio > 0 && !shares_entries()) {
    DeclareCompressor("entries", "attn.compressor.", "self_attn.compressor.", *this, head_size,
                      hidden, list);
  }
  if (!has_indexer()) return;
  list.Matrix("index_q", indexer.heads * indexer.head_size, query_rank,
              {"attn.indexer.wq_b", "self_attn.compressor.indexer.q_b_proj"});
  list.FloatMatrix(
      "index_weights", indexer.heads, hidden,
      {"attn.indexer.weights_proj", "self_attn.compressor.indexer.scorer.weights_proj"});
  if (shares_entries()) return;
  DeclareCompressor("index", "attn.indexer.compressor.", "self_attn.compressor.indexer.", *this,
                    indexer.head_size, hidden, list);
}

std::vector<StoreSpec> CompressedAttentionSpec::Stores(Encoding encoding) const {
  const LatentRowFormat row = RowFormat(encoding, Microscaling::kMxfp8, head_size, rotary_size);
  std::vector<StoreSpec> stores = {
      {.role = "recent", .row_bytes = row.bytes(), .format = row, .window = window}};
  if (sharing.is_source) AddSharedStores(*this, encoding, stores);
  if (shares_entries()) return stores;
  if (ratio > 0) AddCompressorStores("entries", *this, row, stores);
  // These keys only rank the entries, so their rotary channels need not stay wide.
  if (has_indexer()) AddCompressorStores("index", *this, {encoding, indexer.head_size}, stores);
  return stores;
}

}  // namespace conclave::model
