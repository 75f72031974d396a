#include "worker/cache/slot_storage.h"

#include <utility>

#include "base/arithmetic.h"
#include "base/status.h"
#include "worker/cache/cache_layout.h"

namespace conclave::worker {
namespace {

absl::StatusOr<SlotStorage> TakeSlots(size_t count, int vocabulary, kernels::Arena arena) {
  SlotStorage storage{
      .memory = std::move(arena),
      .slots = {.vocabulary = vocabulary},
      .mask_words = count * (1 + kMaxUncommittedTokens) * DivideRoundingUp(vocabulary, 32)};
  kernels::Slots& slots = storage.slots;
  ASSIGN_OR_RETURN(slots.tokens, storage.memory.Take<int32_t>(count * kernels::kSlotTokens));
  ASSIGN_OR_RETURN(slots.places, storage.memory.Take<kernels::SlotPlace>(count));
  ASSIGN_OR_RETURN(slots.tallies, storage.memory.Take<uint32_t>(count * vocabulary));
  ASSIGN_OR_RETURN(slots.biases, storage.memory.Take<float>(count * vocabulary));
  ASSIGN_OR_RETURN(slots.masks, storage.memory.Take<uint32_t>(storage.mask_words));
  return storage;
}

}  // namespace

absl::StatusOr<SlotStorage> SlotStorage::Allocate(int count, int vocabulary,
                                                  kernels::Device& device) {
  return TakeSlots(count, vocabulary, {device, kernels::Device::Usage::kGrowing});
}

size_t SlotStorage::BytesPerSlot(int vocabulary) {
  return TakeSlots(1, vocabulary, kernels::Arena::Counter())->memory.bytes();
}

}  // namespace conclave::worker
