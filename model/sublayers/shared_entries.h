// What DeepSeek V4.1 changes in compressed attention: a few source layers make entries, and index
// keys from those, and the layers after each read them.
#pragma once

#include <span>
#include <vector>

#include "model/sublayers/compressed_attention.h"

namespace conclave::model {

// Completes the model's own layers, which so far have only their windows.
void ReadSharedEntries(const Config& config, const IndexerSpec& indexer, int rope,
                       std::span<CompressedAttentionSpec> layers, ModelBasics& model);

// These two are for a source layer.
void DeclareSharedEntries(const CompressedAttentionSpec& spec, int hidden, TensorList& list);
void AddSharedStores(const CompressedAttentionSpec& spec, Encoding encoding,
                     std::vector<StoreSpec>& stores);

}  // namespace conclave::model
