// The device memory behind the running sequences' slots.
#pragma once

#include <cstddef>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/slot_operands.h"

namespace conclave::worker {

// A CPU commits memory only for the tallies, biases and masks that a request has used.
struct SlotStorage {
  static absl::StatusOr<SlotStorage> Allocate(int count, int vocabulary, kernels::Device& device);
  static size_t BytesPerSlot(int vocabulary);

  kernels::Arena memory;
  kernels::Slots slots;
  size_t mask_words = 0;  // how many there is room for
};

}  // namespace conclave::worker
