// Gives the device a plan: its rows in one upload, and its changes to the slots.
#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/slot_operands.h"
#include "worker/cache/cache_storage.h"
#include "worker/cache/slot_storage.h"
#include "worker/plan/step_plan.h"

namespace conclave::worker {

class PlanSender {
 public:
  struct Buffers {
    std::byte* rows = nullptr;
    kernels::WordPatch* patches = nullptr;
  };
  static absl::StatusOr<Buffers> TakeBuffers(int max_rows, kernels::Arena& memory);

  // The references must outlive the sender.
  PlanSender(kernels::Device& device, const CacheStorage& cache, const SlotStorage& storage,
             Buffers buffers)
      : device_(device), cache_(cache), storage_(storage), buffers_(buffers) {}

  // It does not wait, and the step before may still be running.
  kernels::PlannedStep Send(const StepPlan& plan);

 private:
  void ChangePages(std::span<const PageChange> changes, CacheStorage::PageTable table);
  void ReplaceEdits(const SlotEdits& edits);
  void Patch(std::span<const kernels::WordPatch> patches, kernels::PatchRule rule, void* words);
  // Returns where the device will have them.
  template <typename Value>
  const Value* Stage(const std::vector<Value>& values);

  kernels::Device& device_;
  const CacheStorage& cache_;
  const SlotStorage& storage_;
  const Buffers buffers_;
  std::vector<std::byte> staged_rows_;
  std::vector<kernels::WordPatch> staged_patches_;
};

}  // namespace conclave::worker
