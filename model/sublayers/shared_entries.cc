#include "model/sublayers/shared_entries.h"

#include <algorithm>
#include <bit>

#include <fmt/core.h>

#include "model/common/layer_lists.h"
#include "model/common/size_limits.h"

namespace conclave::model {
namespace {

constexpr std::string_view kSources = "kv_source_layer_ids";
constexpr std::string_view kIndexers = "index_source_layer_ids";

void ReadCandidates(const Config& config, std::span<CompressedAttentionSpec> layers,
                    ModelBasics& model) {
  constexpr std::string_view kKey = "candidate_source_layer_id";
  const int count = static_cast<int>(layers.size());
  const int ranker = config.OptionalInteger(kKey, {-1, count - 1.0}).value_or(-1);
  if (ranker < 0) return;
  const int blocks = config.Integer("candidate_topk_blocks", kRanks, 2048);
  const int block_entries = ReadPowerOfTwo(config, "candidate_block_size", {1, 32}, 8);
  if (!layers[ranker].has_indexer())
    return config.Reject(kKey, fmt::format("one of {}", kIndexers));
  model.shared_choices.candidate_blocks = blocks;
  for (int layer = ranker; layer < count; ++layer) {
    EntrySharing& sharing = layers[layer].sharing;
    if (!layers[layer].has_indexer()) continue;
    if (sharing.source_layer != layers[ranker].sharing.source_layer) {
      return config.Reject(kKey, fmt::format("a layer that no other of {} follows", kSources));
    }
    sharing.block_entries = block_entries;
    sharing.ranks_blocks = layer == ranker;
    // The ranker's own choice is unrestricted. But its best entries lie in as many of its best
    // blocks, so with more blocks than that, beside the newest, it need not search twice.
    sharing.searches_blocks = layer > ranker || blocks > layers[layer].indexer.chosen_entries;
  }
}

}  // namespace

void ReadSharedEntries(const Config& config, const IndexerSpec& indexer, int rope,
                       std::span<CompressedAttentionSpec> layers, ModelBasics& model) {
  const int count = static_cast<int>(layers.size());
  const std::vector<int> ratios = config.Integers("compress_ratios", {0, kRatios.max});
  const std::vector<int> sources = ReadLayerNumbers(config, kSources, count);
  const std::vector<int> indexers = ReadLayerNumbers(config, kIndexers, count);
  if (std::ssize(ratios) < count) {
    return config.Reject("compress_ratios", fmt::format("an entry for each of {} layers", count));
  }
  if (!std::ranges::includes(indexers, sources)) {
    return config.Reject(kIndexers, fmt::format("a list that has all of {}", kSources));
  }
  model.shared_choices.entries = indexer.chosen_entries;
  int source = -1;
  for (int layer = 0; layer < count; ++layer) {
    const int ratio = ratios[layer];
    if (ratio == 0) continue;
    if (std::ranges::binary_search(sources, layer)) source = layer;
    if (!std::has_single_bit(static_cast<unsigned>(ratio))) {
      return config.Refuse("compress_ratios", "only 0 and powers of two");
    }
    if (source < 0 || ratios[source] != ratio) {
      return config.Reject(kSources,
                           fmt::format("a source of ratio {} for layer {}", ratio, layer));
    }
    CompressedAttentionSpec& spec = layers[layer];
    spec.rope = rope;
    spec.ratio = ratio;
    spec.sharing = {.source_layer = source, .is_source = source == layer};
    spec.indexer = indexer;
    if (!std::ranges::binary_search(indexers, layer)) spec.indexer.heads = 0;
  }
  ReadCandidates(config, layers, model);
}

void DeclareSharedEntries(const CompressedAttentionSpec& spec, int hidden, TensorList& list) {
  list.FloatMatrix("entries_values", spec.head_size, hidden, {"attn.compressor.wkv"});
  if (spec.ratio > 1) {
    list.FloatMatrix("entries_gates", spec.head_size, hidden, {"attn.compressor.wgate"});
  }
  list.Norm("entries_norm", spec.head_size, {"attn.compressor.norm"});
  list.FloatMatrix("index_values", spec.indexer.head_size, spec.head_size, {"attn.indexer.wk"});
  list.Norm("index_norm", spec.indexer.head_size, {"attn.indexer.k_norm"});
}

void AddSharedStores(const CompressedAttentionSpec& spec, Encoding encoding,
                     std::vector<StoreSpec>& stores) {
  const LatentRowFormat entry =
      spec.RowFormat(encoding, Microscaling::kNvfp4, spec.head_size, spec.rotary_size);
  const LatentRowFormat key =
      spec.RowFormat(encoding, Microscaling::kMxfp4, spec.indexer.head_size, 0);
  stores.push_back({"entries", entry.bytes(), entry, spec.ratio});
  stores.push_back({"index", key.bytes(), key, spec.ratio});
  if (spec.ratio == 1) return;
  for (const char* role : {"entries_values", "entries_gates"}) {
    stores.push_back(StoreSpec::Carried(role, spec.head_size, spec.ratio, spec.ratio));
  }
}

}  // namespace conclave::model
