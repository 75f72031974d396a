#pragma once

#include <cstddef>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

namespace conclave::text::bpe {

// A stretch of UTF-8 text on its way to becoming words. Pieces flow through the stages one at a
// time, so a long text is never held as a list of words.
struct Piece {
  std::string_view text;
  bool starts_input = false;

  // `part` must lie within `text`.
  Piece Narrowed(std::string_view part) const {
    return {part, starts_input && part.data() == text.data()};
  }
};

// The piece's text is valid only during the call.
using PieceSink = absl::FunctionRef<absl::Status(Piece)>;

}  // namespace conclave::text::bpe
