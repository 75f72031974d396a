#pragma once

#include <cstdint>
#include <vector>

#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

// For a single text, all that a post-processor does is to put tokens around it.
struct PostProcessor {
  static absl::StatusOr<PostProcessor> Read(const Setting& setting);

  std::vector<int32_t> before;
  std::vector<int32_t> after;
};

}  // namespace conclave::text::bpe
