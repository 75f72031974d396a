// One output's place in a grammar, and the tokens that may come next.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include <absl/status/status.h>

#include "grammar/compiler.h"
#include "grammar/token_rules.h"

namespace xgrammar {
class GrammarMatcher;
}  // namespace xgrammar

namespace conclave::grammar {

// As in control::Grammar and control::Decoding.
struct OutputRules {
  std::vector<int32_t> begins_after;
  std::vector<int32_t> end_tokens;
  std::vector<int32_t> stop_tokens;
  int min_tokens = 0;
  TokenRules tokens;
  Vocabulary vocabulary;  // needed for a budget, and where there is no grammar
};

// A mask depends only on the tokens before it, not on how they were split into calls or on what was
// drafted. An end token is allowed once the grammar is satisfied. Unless nothing else is allowed, a
// mask leaves out the stop and end tokens before min_tokens, and always the end tokens that are not
// stop tokens, which is what ignore_eos asks for.
class GrammarCursor {
 public:
  // A grammar with no tables allows everything, and leaves it to the rules.
  GrammarCursor(CompiledGrammar grammar, OutputRules rules);
  ~GrammarCursor();

  // Moves past `tokens`, and makes the masks for the next token and for the one after each draft,
  // up to the first draft that is not allowed. kInvalidArgument means that no token is allowed,
  // that finding them costs too much, or that a late check has failed. After any error the cursor
  // cannot be used.
  absl::Status Advance(std::span<const int32_t> tokens, std::span<const int32_t> drafts);

  // How many of the latest drafts have a mask after them.
  int allowed_drafts() const { return static_cast<int>(masks_.size()) - 1; }
  // As SamplingRow::allowed, for the token after that many drafts. Until the grammar begins, it
  // allows all but the end tokens.
  std::span<const uint32_t> mask(int drafts) const { return masks_[drafts]; }
  // Whether `token`, drawn under a mask, ends the output.
  bool Ends(int32_t token) const;

 private:
  using Mask = std::vector<uint32_t>;

  absl::Status Push(int32_t token);
  void Pop();
  // The first of the grammar's late checks that the output fails.
  absl::Status RunLateChecks() const;
  // Adds the mask for the next token, and says whether it allows any.
  absl::StatusOr<bool> AddMask();
  void ApplyRules(Mask& mask) const;

  const CompiledGrammar grammar_;
  const OutputRules rules_;
  std::unique_ptr<xgrammar::GrammarMatcher> matcher_;  // made by the first Advance
  std::optional<ReasoningMeter> meter_;
  std::vector<int32_t> output_;
  std::optional<size_t> begins_at_;  // in `output_`; never without tables
  std::vector<Mask> masks_;
};

}  // namespace conclave::grammar
