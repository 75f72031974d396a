// DeepSeek V4's attention. A position caches one row, which is both key and value for all heads.
// Beyond its sliding window a token sees compressed entries: all of them (heavily compressed
// attention, HCA), or those that an indexer picks (compressed sparse attention, CSA). In V4.1 only
// a few layers make entries, and later ones read them.
#pragma once

#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

// Chooses the compressed entries that a token attends to, by keys that are compressed like them.
struct IndexerSpec {
  int heads = 0;  // 0 in a layer without one, whose tokens see all entries
  int head_size = 0;
  int chosen_entries = 0;
};

// V4.1's. A layer without an indexer takes the latest one's choice.
struct EntrySharing {
  int source_layer = -1;  // whose entries and index keys are read; -1 in V4
  bool is_source = false;
  // A search may be limited to the best blocks of so many entries, which one layer ranks for all.
  int block_entries = 0;
  bool ranks_blocks = false;
  bool searches_blocks = false;
};

struct CompressedAttentionSpec {
  int heads = 0;
  int head_size = 0;
  int rotary_size = 0;  // how many of a head's last channels are rotated
  int query_rank = 0;   // `q_lora_rank`, of the bottleneck before the queries
  float score_scale = 1;
  int window = 0;  // how many positions a token sees whole, itself included
  int rope = 0;    // an index into ModelBasics::ropes
  int ratio = 0;   // tokens to an entry, a power of two; 0 in a layer that has only its window
  IndexerSpec indexer;
  // The heads' outputs are cut into groups, and each is projected to `output_rank` on its own.
  int output_groups = 0;
  int output_rank = 0;
  EntrySharing sharing;
  bool norms_query_heads = true;
  bool is_microscaled = false;  // whether an FP8 cache has V4.1's formats
  int block_rows = 0;           // in a stage of DSpark: so many rows see each other, and one window

  bool shares_entries() const { return sharing.source_layer >= 0; }
  bool has_indexer() const { return indexer.heads > 0; }
  LatentRowFormat RowFormat(Encoding encoding, Microscaling microscaling, int width,
                            int wide_channels) const {
    if (is_microscaled && encoding == Encoding::kFloat8) return {encoding, width, 0, microscaling};
    return {encoding, width, wide_channels};
  }
  // How many runs of `ratio` tokens an entry draws on.
  int runs_per_entry() const { return has_indexer() && !shares_entries() ? 2 : 1; }

  // One for each layer. It adds their ropes to `model`, and sets its context.
  static std::vector<CompressedAttentionSpec> Read(const Family& family, const Config& config,
                                                   int layers, ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
  std::vector<StoreSpec> Stores(Encoding encoding) const;
};

}  // namespace conclave::model
