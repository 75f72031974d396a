// What compressed attention sees beyond its window: makes the entries and their index keys, or
// finds another layer's, and chooses among them.
#pragma once

#include <string>

#include "worker/layers/sublayer.h"

namespace conclave::worker {

class CompressedEntries {
 public:
  CompressedEntries(const model::CompressedAttentionSpec& spec, const LayerParts& parts);

  // Completes `attention`. The indexer's queries are projected from `low_queries`.
  void Queue(const PassContext& pass, Rows in, Rows low_queries,
             kernels::LatentAttention& attention) const;

 private:
  // Turns runs of tokens into rows of a cache. Without gates, it takes a run's last token.
  class Compressor {
   public:
    Compressor(const std::string& role, const model::CompressedAttentionSpec& spec,
               const LayerParts& parts);

    const kernels::LatentCache& cache() const { return compressor_.entries; }
    void Queue(const PassContext& pass, Rows in, Rows unrotated = {}) const;

   private:
    Linear values_;
    Linear gates_;
    kernels::Compressor compressor_;
  };

  void MakeEntries(const PassContext& pass, Rows in) const;
  const int32_t* Select(const PassContext& pass, Rows in, Rows low_queries) const;

  const model::CompressedAttentionSpec spec_;
  const int candidate_blocks_;
  const Compressor entries_;
  const Compressor index_keys_;
  const Linear index_query_;
  const Linear index_weights_;
};

}  // namespace conclave::worker
