#include "model/sublayers/token_indexer.h"

#include <algorithm>
#include <string>

#include <fmt/core.h>

#include "model/common/layer_lists.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

struct IndexerKeys {
  std::string_view heads = "index_n_heads";
  std::string_view head_size = "index_head_dim";
  std::string_view budget = "index_topk";
  std::string_view pool = "index_kpool";
};
constexpr IndexerKeys kQwenKeys = {"indexer_n_heads", "indexer_head_dim", "indexer_budget",
                                   "indexer_compress_ratio"};

TokenIndexerSpec ReadOneIndexer(const Family& family, const Config& config, int rotary_size) {
  const IndexerKind kind = family.indexer;
  const bool is_qwen = kind == IndexerKind::kPooledQwen;
  const IndexerKeys keys = is_qwen ? kQwenKeys : IndexerKeys();
  TokenIndexerSpec spec = {.kind = kind,
                           .heads = config.Integer(keys.heads, kHeads, family.defaults.index_heads),
                           .head_size = config.Integer(keys.head_size, kHeadSizes, 128)};
  if (is_qwen || kind == IndexerKind::kPooledGlm) {
    spec.pool = ReadPowerOfTwo(config, keys.pool, kRatios, is_qwen ? 4 : 16);
  }
  const int budget = config.Integer(keys.budget, kRanks, 2048);
  if (budget % spec.pool != 0) {
    config.Reject(keys.budget, fmt::format("a multiple of {} ({})", keys.pool, spec.pool));
  }
  spec.chosen_pools = budget / spec.pool;
  if (spec.head_size < rotary_size) {
    config.Reject(keys.head_size, fmt::format("at least the {} rotary channels", rotary_size));
  }
  if (!is_qwen && config.Flag("indexer_rope_interleave", kind != IndexerKind::kDeepseek)) {
    spec.pairing = RotaryPairing::kInterleaved;
  }
  return spec;
}

// "full" or "shared" for each layer, from whichever of three spellings the config has.
std::vector<std::string> ReadIndexerTypes(const Config& config, int layers) {
  const int period = config.Integer("index_topk_freq", kLayers, 1);
  const int offset = config.Integer("index_skip_topk_offset", kLayerNumbers, 2);
  const std::string pattern = config.Text("index_topk_pattern").value_or("");
  if (!pattern.empty() &&
      (std::ssize(pattern) < layers || pattern.find_first_not_of("FS") != std::string::npos)) {
    config.Reject("index_topk_pattern", fmt::format("F or S for each of {} layers", layers));
  }
  return ReadLayerList(config, "indexer_types", layers, {"full", "shared"}, [&](int layer) {
    const bool is_full = layer < std::ssize(pattern)
                             ? pattern[layer] == 'F'
                             : std::max(layer - offset + 1, 0) % period == 0;
    return is_full ? "full" : "shared";
  });
}

}  // namespace

std::vector<TokenIndexerSpec> TokenIndexerSpec::Read(const Family& family, const Config& config,
                                                     int layers, int rotary_size,
                                                     ModelBasics& model) {
  if (family.indexer == IndexerKind::kNone) return std::vector<TokenIndexerSpec>(layers);
  std::vector specs(layers, ReadOneIndexer(family, config, rotary_size));
  model.shared_choices.entries = specs.front().chosen_pools;
  if (family.indexer != IndexerKind::kPooledQwen) {
    const std::vector<std::string> types = ReadIndexerTypes(config, layers - model.draft_layers());
    for (size_t layer = 0; layer < types.size(); ++layer) {
      specs[layer].reuses_choice = types[layer] == "shared";
    }
  }
  return specs;
}

void TokenIndexerSpec::Declare(const ModelBasics& model, int query_inputs, TensorList& list) const {
  if (!chooses()) return;
  const int hidden = model.hidden_size;
  const int queries = heads * head_size;
  if (kind == IndexerKind::kPooledQwen) {
    list.FloatMatrix("index_qk", queries + head_size, hidden, {"self_attn.indexer.index_qk_proj"})
        .cuts = {Cut::Joining("index_q", {{1, 0, queries}}),
                 Cut::Joining("index_k", {{1, queries, head_size}})};
    list.Norm("index_q_norm", head_size, {"self_attn.indexer.q_layernorm"});
    list.Norm("index_k_norm", head_size, {"self_attn.indexer.k_layernorm"});
    return;
  }
  const bool is_pooled = kind == IndexerKind::kPooledGlm;
  list.FloatMatrix("index_q", queries, query_inputs, {"self_attn.indexer.wq_b"})
      .is_usually_quantized = !is_pooled;
  list.FloatMatrix("index_k", head_size, hidden, {"self_attn.indexer.wk"}).is_usually_quantized =
      !is_pooled;
  list.Norm("index_k_norm", head_size, {"self_attn.indexer.k_norm"});
  list.Vector("index_k_norm_bias", head_size, {"self_attn.indexer.k_norm.bias"});
  list.FloatMatrix("index_weights", heads, hidden, {"self_attn.indexer.weights_proj"});
  if (!is_pooled) return;
  list.FloatMatrix("index_gates", head_size, hidden,
                   {"self_attn.indexer.index_kpool_compress_gate"})
      .is_bare = true;
  list.Add("index_position_bias", TensorKind::kValues, pool, head_size,
           {"self_attn.indexer.index_kpool_compress_ape"});
}

void TokenIndexerSpec::AddStores(Encoding encoding, std::vector<StoreSpec>& stores) const {
  if (!chooses()) return;
  const LatentRowFormat key = {encoding, head_size};
  stores.push_back({"index", key.bytes(), key, pool});
  if (pool == 1) return;
  stores.push_back(StoreSpec::Carried("index_values", head_size, pool, pool));
  if (kind == IndexerKind::kPooledGlm) {
    stores.push_back(StoreSpec::Carried("index_gates", head_size, pool, pool));
  }
}

}  // namespace conclave::model
