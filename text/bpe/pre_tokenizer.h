#pragma once

#include <functional>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "text/bpe/piece.h"
#include "text/bpe/tokenizer_file.h"

namespace conclave::text::bpe {

// SentencePiece's way with spaces. The pre-tokenizer and the decoder share these settings.
struct Metaspace {
  enum class Prepend : uint8_t { kAlways, kFirst, kNever };

  static absl::StatusOr<Metaspace> Read(const Setting& setting);

  std::string replacement;
  Prepend prepend = Prepend::kAlways;
};

// Splits normalised text into words, across which nothing is merged.
class PreTokenizer {
 public:
  using Stage = std::function<absl::Status(Piece, PieceSink)>;

  static absl::StatusOr<PreTokenizer> Read(const Setting& setting);

  // No word is empty.
  absl::Status Split(Piece piece, PieceSink take_word) const { return Run(0, piece, take_word); }

 private:
  absl::Status Run(size_t stage, Piece piece, PieceSink take_word) const;

  std::vector<Stage> stages_;
};

}  // namespace conclave::text::bpe
