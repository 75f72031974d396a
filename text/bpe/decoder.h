#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

// Turns one token's spelling into bytes. Streaming needs each token to stand alone, so a decoder
// that rewrites text across tokens is refused.
class Decoder {
 public:
  using Stage = std::function<absl::StatusOr<std::string>(std::string_view, bool opens_text)>;

  static absl::StatusOr<Decoder> Read(const Setting& setting);

  absl::StatusOr<std::string> Decode(std::string_view spelling, bool opens_text) const;

 private:
  std::vector<Stage> stages_;
};

}  // namespace conclave::text::bpe
