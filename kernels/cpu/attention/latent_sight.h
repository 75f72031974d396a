// What one row's MLA reads, and what each segment of those keys leaves behind.
#pragma once

#include <algorithm>

#include "kernels/cpu/attention/key_segments.h"
#include "kernels/cpu/scratch.h"

namespace conclave::kernels::cpu {

// A row's keys: the recent ones in order of position, and then the compressed ones.
class LatentSight {
 public:
  LatentSight(const LatentAttention& attention, const LiveRow& row)
      : attention_(attention), sequence_(row.sequence) {
    const int end = row.position + 1;
    recent_ = attention.window > 0 ? std::min(attention.window, end) : end;
    first_recent_ = end - recent_;
    if (attention.compressed.pages == nullptr) return;
    compressed_ = CountVisible(attention.compressed, row.position);
    if (attention.selected == nullptr) return;
    selected_ = attention.selected + ptrdiff_t{row.index} * attention.selected_per_row;
    compressed_ = static_cast<int>(
        std::find(selected_, selected_ + attention.selected_per_row, kNoEntry) - selected_);
  }

  int keys() const { return recent_ + compressed_; }

  const std::byte* operator()(int key) const {
    if (key < recent_) return FindLatent(attention_.recent, sequence_, first_recent_ + key);
    const int entry = key - recent_;
    return FindLatent(attention_.compressed, sequence_,
                      selected_ != nullptr ? selected_[entry] : entry);
  }

 private:
  const LatentAttention& attention_;
  const SequenceRows& sequence_;
  int first_recent_;
  int recent_;
  int compressed_ = 0;
  const int32_t* selected_ = nullptr;
};

// For each head, a segment leaves `stride` floats: its weighted sum of values, padded to whole
// vectors, and after that the score that has a weight of 1, and the total weight.
struct PartialLayout {
  explicit PartialLayout(int value_width)
      : largest(RoundUp(value_width, kLineFloats)),
        total(largest + 1),
        stride(largest + kLineFloats) {}

  int largest;
  int total;
  int stride;
};

}  // namespace conclave::kernels::cpu
