// One attempt at a request, on the rank that runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "conclave/control/control.pb.h"
#include "kernels/operands.h"
#include "worker/cache/cache_manager.h"

namespace conclave::worker {

class Guide;

// Everything that decides the next token follows from the Submit and the tokens so far, so a
// sequence that is rebuilt on another rank goes on exactly as it would have.
class Sequence {
 public:
  explicit Sequence(const control::Submit& submit);
  ~Sequence();

  const control::AttemptId& id() const { return id_; }
  // Without its biases and its grammar's source, which can be large.
  const control::Decoding& decoding() const { return decoding_; }
  std::span<const int32_t> tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int prompt_length() const { return prompt_length_; }
  int max_length() const { return prompt_length_ + decoding_.max_tokens(); }
  // The tokens that are known but not yet computed. This gap is all that the scheduler serves.
  int owed() const { return length() - cache.computed; }

  // How to draw the next token, had `assumed` been appended first. Appends its edits to `edits`.
  // `is_masked` says that a grammar has a mask there, which also sees to min_tokens.
  kernels::SamplingRow NextDraw(std::span<const int32_t> assumed,
                                std::vector<kernels::LogitEdit>& edits,
                                bool is_masked = false) const;
  bool StopsAt(int32_t token) const;
  // Adds a generated token, and says whether it is the last.
  v1::FinishReason Append(int32_t token);

  CacheLease cache;
  std::shared_ptr<Guide> guide;  // null without a grammar
  // Guesses at the next tokens, for the next step to verify. The output never depends on them.
  std::vector<int32_t> drafts;
  // The first prompt token whose log-probability is still to be reported, or the prompt's length.
  int next_scored = 0;
  // Whether a step of this sequence has been committed.
  bool started = false;

 private:
  // A token that has a `logit_bias`, or may be penalized.
  struct EditedToken {
    int32_t token = 0;
    float bias = 0;
    int32_t generated_count : 31 = 0;
    uint32_t seen : 1 = 0;  // in the prompt or the output
  };

  int generated() const { return length() - prompt_length_; }
  void TabulateEditedTokens(const control::Submit& submit);
  bool IsEdited(int32_t token) const;
  void Record(int32_t token);

  control::AttemptId id_;
  control::Decoding decoding_;  // its stop tokens are sorted
  int prompt_length_;
  size_t submit_bytes_;  // roughly
  std::vector<int32_t> tokens_;
  // Sorted by token. Every waiting choice has one, so it is dense.
  std::vector<EditedToken> edited_tokens_;
};

}  // namespace conclave::worker
