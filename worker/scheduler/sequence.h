// One attempt at a request, on the rank that runs it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "conclave/control/control.pb.h"
#include "kernels/slot_operands.h"
#include "worker/cache/cache_manager.h"
#include "worker/plan/step_plan.h"

namespace conclave::worker {

class Guide;

// Everything that decides the next token follows from the Submit and the tokens so far, so a
// sequence that is rebuilt on another rank goes on exactly as it would have.
class Sequence {
 public:
  explicit Sequence(const control::Submit& submit);
  ~Sequence();

  const control::AttemptId& id() const { return id_; }
  // Without its biases and what only its guide reads, which can be large.
  const control::Decoding& decoding() const { return decoding_; }
  std::span<const int32_t> tokens() const { return tokens_; }
  int length() const { return static_cast<int>(tokens_.size()); }
  int prompt_length() const { return prompt_length_; }
  int max_length() const { return prompt_length_ + decoding_.max_tokens(); }

  // What all its draws share.
  const kernels::SamplingRow& sampling() const { return sampling_; }
  // Whether the draws from now on need tallies. Once this is false it stays so.
  bool is_edited() const;
  bool is_biased() const { return !biases_.empty(); }
  // The tallies of its tokens so far, and its biases.
  SlotEdits EditsFor(int slot) const;

  // Adds a generated token, and says whether it is the last.
  v1::FinishReason Append(int32_t token);

  CacheLease cache;
  std::shared_ptr<Guide> guide;       // null while its draws need no masks
  std::shared_ptr<Guide> idle_guide;  // see Guide::idle_tokens
  // Guesses at the next tokens, for the next step to verify. The output never depends on them.
  std::vector<int32_t> drafts;
  // The first prompt token whose log-probability is still to be reported, or the prompt's length.
  int next_scored = 0;
  // Whether a step of this sequence has been committed.
  bool started = false;

 private:
  bool is_penalized() const;

  control::AttemptId id_;
  control::Decoding decoding_;  // its stop tokens are sorted
  int prompt_length_;
  size_t submit_bytes_;  // roughly
  std::vector<int32_t> tokens_;
  kernels::SamplingRow sampling_;
  std::vector<kernels::WordPatch> biases_;  // as in SlotEdits
};

}  // namespace conclave::worker
