// GQA through MLA's kernels, which can attend to chosen tokens and take wider heads. Each KV head
// has a cache whose rows are a value and then some of a key. A query is spread to the same width,
// with zeros where it must meet nothing.
#pragma once

#include <cstdint>
#include <vector>

#include "worker/layers/sublayer.h"
#include "worker/layers/token_indexer.h"

namespace conclave::worker {

class LatentGqa {
 public:
  LatentGqa(const model::GqaSpec& spec, const LayerParts& parts);

  // In place of Device::RotateAndStore and Attend. `in` is what the heads were projected from.
  void Attend(const PassContext& pass, Rows in, const kernels::GqaInputs& heads, Rows out) const;
  void AddShapes(kernels::SelfCheckShapes& shapes) const;

 private:
  void AttendWithKvHead(const PassContext& pass, const kernels::GqaInputs& heads, int kv_head,
                        const int32_t* selected, Rows out) const;

  const model::GqaSpec spec_;
  const int32_t* const key_channels_;
  const int32_t* const query_channels_;
  const TokenIndexer indexer_;
  std::vector<kernels::LatentCache> caches_;
};

}  // namespace conclave::worker
