// A model that is only a hash. Each layer writes a row's state to a cell and then mixes in every
// cell that the row can see, so one wrong page changes the output. With an MTP block the last pool
// is the block's.
#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "conclave/control/control.pb.h"
#include "kernels/cpu/cpu_device.h"
#include "worker/cache/cache_layout.h"
#include "worker/plan/step_plan.h"

namespace conclave::worker::hashed {

inline constexpr int kVocabulary = 50;
inline constexpr int kStopToken = 0;
inline constexpr int kMaxLength = 48;

// Nearly always one of two tokens, so that half of all drafts are right.
int32_t Draw(uint64_t state, uint64_t seed);

struct Output {
  std::vector<int32_t> tokens;
  std::vector<float> scores;  // the prompt's, then those of `tokens`, where asked for
  v1::FinishReason finish_reason = v1::FINISH_REASON_UNSPECIFIED;
};

// With no pages, no slots and no scheduler. Under a frequency penalty, a draw also depends on how
// often token 1 has been generated.
Output RunAlone(const CacheLayout& layout, const control::Submit& submit);
// What the block drafts after `tokens`, likewise.
std::vector<int32_t> DraftAlone(const CacheLayout& layout, const control::Submit& submit,
                                std::vector<int32_t> tokens, int count);

// Runs plans on pages and slots, with the CPU's own operations on those.
class PagedRunner {
 public:
  PagedRunner(const CacheLayout& layout, int slots, int max_rows);

  std::vector<PassResult> Run(const StepPlan& plan, int depth);
  // As after a step that was abandoned halfway.
  void SpoilSlots();

 private:
  void UpdateSlots(const StepPlan& plan);
  void RunLayers(int pass, const kernels::PassInputs& inputs);
  PassResult RunHead(const kernels::PassInputs& inputs, const int32_t* assumed) const;
  std::vector<kernels::TokenScore> ScoreRows(const int32_t* rows,
                                             const std::vector<int32_t>& tokens, int top) const;

  const CacheLayout layout_;
  const int max_rows_;
  const std::unique_ptr<kernels::Device> cpu_ = kernels::MakeCpuDevice(1);
  std::vector<std::vector<std::vector<uint64_t>>> pages_;  // by pool, page and position
  std::vector<std::vector<int32_t>> page_tables_;
  std::vector<int32_t> slot_tokens_;
  std::vector<kernels::SlotPlace> places_;
  std::vector<uint32_t> tallies_;
  std::vector<uint64_t> states_;  // of the latest pass
};

}  // namespace conclave::worker::hashed
