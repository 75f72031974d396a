// Embeddings of a token's last few tokens, from a very large table of their hashes: DeepSeek's
// Engram, and Qwen's per-layer embeddings (PLE). A gate decides how much each stream takes.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "model/common/config.h"
#include "model/common/declarations.h"
#include "model/common/family.h"
#include "model/common/model_basics.h"

namespace conclave::model {

struct NgramEmbeddingSpec {
  NgramKind kind = NgramKind::kEngram;
  int longest = 0;
  int heads = 0;  // for each length from 2 on
  int row_size = 0;
  int padding_token = 0;
  std::vector<int64_t> multipliers;  // empty if the checkpoint stores them
  std::vector<int64_t> primes;       // the rows of each length's heads, in order
  int table_rows = 0;
  int parts = 1;  // the tensors that the table is cut into, by rows
  // Unless this is 0, a convolution of what the streams took is added too. Its dilation is
  // `longest`.
  int taps = 0;
  int stream_values = 0;  // of all streams together

  int embedding_size() const { return static_cast<int>(primes.size()) * row_size; }

  // One for each of the model's own layers, and empty for most.
  static std::vector<std::optional<NgramEmbeddingSpec>> Read(const Family& family,
                                                             const Config& config, int layers,
                                                             ModelBasics& model);
  void Declare(const ModelBasics& model, TensorList& list) const;
  void AddStores(std::vector<StoreSpec>& stores) const;
};

}  // namespace conclave::model
