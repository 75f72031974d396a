#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "text/bpe/tokenizer_file.h"

struct pcre2_real_code_8;

namespace conclave::text::bpe {

// What `tokenizers` splits or replaces by: a literal string or a regular expression. Immutable.
class Pattern {
 public:
  using Visitor = absl::FunctionRef<absl::Status(std::string_view span, bool is_match)>;

  static absl::StatusOr<Pattern> Literal(std::string_view text);
  // `expression` is in Oniguruma's syntax.
  static absl::StatusOr<Pattern> Regex(std::string_view expression);
  // From {"String": ...} or {"Regex": ...}.
  static absl::StatusOr<Pattern> Read(const Setting& setting);

  // Cuts UTF-8 text into matches and the spans between them, and visits all in order. Only a match
  // can be empty. Fails if the expression backtracks out of proportion to the text.
  absl::Status Partition(std::string_view text, Visitor visit) const;
  absl::StatusOr<std::string> Replace(std::string_view text, std::string_view replacement) const;

 private:
  using Code = std::shared_ptr<pcre2_real_code_8>;

  explicit Pattern(Code code) : code_(std::move(code)) {}
  static absl::StatusOr<Pattern> Compile(std::string_view expression, uint32_t options);

  Code code_;
};

}  // namespace conclave::text::bpe
