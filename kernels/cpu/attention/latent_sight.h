// What one row's MLA reads, and what each segment of those keys leaves behind.
#pragma once

#include <algorithm>

#include "kernels/cpu/attention/key_segments.h"
#include "kernels/cpu/scratch.h"

namespace conclave::kernels::cpu {

// A row's keys: the recent ones that it sees whatever is selected, in order, and then the others.
class LatentSight {
 public:
  LatentSight(const LatentAttention& attention, const LiveRow& row)
      : attention_(attention), row_(row), recent_(attention.RecentRows(row.position)) {
    others_ = attention.OtherRows(row.position);
    if (attention.selected == nullptr) return;
    selected_ = attention.selected + ptrdiff_t{row.index} * attention.selected_per_row;
    const int32_t* end = std::find(selected_, selected_ + attention.selected_per_row, kNoEntry);
    others_ = static_cast<int>(end - selected_) * attention.pool;
  }

  int keys() const { return recent_ + others_; }

  StoredLatent operator()(int key) const {
    const LatentCache& recent = attention_.recent;
    const int other = key - recent_;
    if (other < 0) return At(recent, row_.position + 1 + other);
    if (attention_.own != nullptr) return {attention_.OwnRow(row_.index, other), recent.format};
    if (selected_ == nullptr) return At(attention_.compressed, other);
    const int pool = attention_.pool;
    return At(attention_.selects_recent() ? recent : attention_.compressed,
              selected_[other / pool] * pool + other % pool);
  }

 private:
  StoredLatent At(const LatentCache& cache, int index) const {
    return {FindLatent(cache, row_.sequence, index), cache.format};
  }

  const LatentAttention& attention_;
  const LiveRow& row_;
  const int recent_;
  int others_;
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
