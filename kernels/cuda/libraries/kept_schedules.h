// Lets the layers of a pass share the schedules of a library's attention.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/scratch.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

class KeptSchedules {
 public:
  // So many kinds of layer, each with room for a step of 32,000 rows.
  static constexpr int kKinds = 4;
  static constexpr size_t kBytes = size_t{kKinds} << 20;

  // All that a schedule depends on, but for the batch.
  using Kind = std::array<int, 6>;

  struct Place {
    Scratch memory;
    bool is_planned;  // if not, the caller must plan it before it claims another
  };

  // `memory` has kBytes, and no other use.
  explicit KeptSchedules(Scratch memory) : memory_(memory) {}

  Place Claim(SequenceBatch batch, const Kind& kind) {
    if (batch.stamp == 0 || batch.stamp != stamp_) count_ = 0;
    stamp_ = batch.stamp;
    auto index = std::find(kinds_.begin(), kinds_.begin() + count_, kind) - kinds_.begin();
    const bool is_planned = index < count_;
    if (!is_planned) {
      count_ = std::min(count_ + 1, kKinds);
      index = count_ - 1;
      kinds_[index] = kind;
    }
    const size_t bytes = memory_.bytes / kKinds;
    return {{memory_.data + index * bytes, bytes}, is_planned};
  }

 private:
  Scratch memory_;
  uint32_t stamp_ = 0;
  std::array<Kind, kKinds> kinds_{};
  int count_ = 0;
};

}  // namespace conclave::kernels::cuda
