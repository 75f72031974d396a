#include "worker/runner/plan_sender.h"

#include <algorithm>

#include "base/status.h"
#include "kernels/sampling_operations.h"

namespace conclave::worker {
namespace {

using kernels::PatchRule;

constexpr size_t kPatchesAtOnce = 16 << 10;

}  // namespace

absl::StatusOr<PlanSender::Buffers> PlanSender::TakeBuffers(int max_rows, kernels::Arena& memory) {
  Buffers buffers;
  constexpr size_t kRowBytes = sizeof(kernels::PlannedSequence) + 2 * sizeof(int32_t);
  ASSIGN_OR_RETURN(buffers.rows, memory.Take<std::byte>(max_rows * kRowBytes));
  ASSIGN_OR_RETURN(buffers.patches, memory.Take<kernels::WordPatch>(kPatchesAtOnce));
  return buffers;
}

template <typename Value>
const Value* PlanSender::Stage(const std::vector<Value>& values) {
  const std::byte* place = buffers_.rows + staged_rows_.size();
  const std::span<const std::byte> bytes = std::as_bytes(std::span(values));
  staged_rows_.insert(staged_rows_.end(), bytes.begin(), bytes.end());
  return reinterpret_cast<const Value*>(place);
}

kernels::PlannedStep PlanSender::Send(const StepPlan& plan) {
  for (size_t pool = 0; pool < plan.page_changes.size(); ++pool) {
    ChangePages(plan.page_changes[pool], cache_.page_tables()[pool]);
  }
  for (const SlotEdits& edits : plan.slot_edits) ReplaceEdits(edits);
  CONCLAVE_CHECK(plan.masks.size() <= storage_.mask_words);
  kernels::Upload(device_, plan.masks, storage_.slots.masks);

  staged_rows_.clear();
  // The sequences come first, for their alignment.
  const kernels::PlannedStep step{.sequences = Stage(plan.sequences),
                                  .tokens = Stage(plan.tokens),
                                  .positions = Stage(plan.positions),
                                  .sequence_count = static_cast<int>(plan.sequences.size()),
                                  .rows = static_cast<int>(plan.tokens.size()),
                                  .draws = plan.draws,
                                  .chains = plan.chains,
                                  .slots = storage_.slots};
  device_.Upload(staged_rows_, buffers_.rows);
  return step;
}

void PlanSender::ChangePages(std::span<const PageChange> changes, CacheStorage::PageTable table) {
  const int places = storage_.slots.table_blocks * table.pages_per_block;
  staged_patches_.clear();
  for (const auto& [slot, place, page] : changes) {
    CONCLAVE_CHECK(place < places);
    staged_patches_.push_back({slot * places + place, static_cast<uint32_t>(page)});
  }
  Patch(staged_patches_, PatchRule::kSet, table.entries);
}

void PlanSender::ReplaceEdits(const SlotEdits& edits) {
  const kernels::Slots& slots = storage_.slots;
  const ptrdiff_t first = ptrdiff_t{edits.slot} * slots.vocabulary;
  device_.sampling().ZeroWords(slots.tallies + first, slots.vocabulary);
  Patch(edits.flags, PatchRule::kOr, slots.tallies + first);
  Patch(edits.generated, PatchRule::kAdd, slots.tallies + first);
  if (edits.biases.empty()) return;
  device_.sampling().ZeroWords(slots.biases + first, slots.vocabulary);
  Patch(edits.biases, PatchRule::kSet, slots.biases + first);
}

void PlanSender::Patch(std::span<const kernels::WordPatch> patches, PatchRule rule, void* words) {
  while (!patches.empty()) {
    const size_t count = std::min(patches.size(), kPatchesAtOnce);
    kernels::Upload(device_, patches.first(count), buffers_.patches);
    device_.sampling().PatchWords(buffers_.patches, static_cast<int>(count), rule, words);
    patches = patches.subspan(count);
  }
}

}  // namespace conclave::worker
