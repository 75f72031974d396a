#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

// Rewrites text before it is split into words.
class Normalizer {
 public:
  using Stage = std::function<absl::StatusOr<std::string>(std::string_view)>;

  static absl::StatusOr<Normalizer> Read(const Setting& setting);
  // The Replace stage, which decoders have too.
  static absl::StatusOr<Stage> ReadReplace(const Setting& setting);

  absl::StatusOr<std::string> Normalize(std::string_view text) const;

 private:
  std::vector<Stage> stages_;
};

}  // namespace conclave::text::bpe
