// Chooses experts and sorts rows by them. There is too little work here to vectorise.
#include <algorithm>
#include <array>
#include <numeric>
#include <vector>

#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"
#include "kernels/router_row.h"

namespace conclave::kernels::cpu {
namespace {

// Keeps in `best` the indices of the greatest selection scores that it is offered, best first.
// Among equals the earlier offer wins. A thread may have only one at a time.
class Ranking {
 public:
  explicit Ranking(std::span<int32_t> best) : best_(best) {
    thread_local std::vector<float> scratch;
    selection_scores_ = Room(scratch, best.size());
  }

  void Offer(int32_t index, float selection_score) {
    size_t place = std::min(offers_++, best_.size());
    for (; place > 0 && selection_score > selection_scores_[place - 1]; --place) {
      Put(place, best_[place - 1], selection_scores_[place - 1]);
    }
    Put(place, index, selection_score);
  }

 private:
  void Put(size_t place, int32_t index, float selection_score) {
    if (place == best_.size()) return;
    best_[place] = index;
    selection_scores_[place] = selection_score;
  }

  std::span<int32_t> best_;
  std::span<float> selection_scores_;
  size_t offers_ = 0;
};

void Choose(const RouterRow& row, std::span<int32_t> chosen) {
  std::array<int32_t, kMaxRoutingGroups> groups{};
  std::iota(groups.begin(), groups.end(), 0);
  const std::span kept(groups.data(), row.rule.kept_groups);
  if (row.drops_groups()) {
    Ranking ranking(kept);
    for (int group = 0; group < row.rule.groups; ++group) {
      ranking.Offer(group, row.GroupSelectionScore(group));
    }
    std::ranges::sort(kept);
  }
  Ranking ranking(chosen);
  for (const int32_t group : kept) {
    for (int expert = group * row.group_size(); expert < (group + 1) * row.group_size(); ++expert) {
      ranking.Offer(expert, row.SelectionScore(expert));
    }
  }
}

void Weigh(const RouterRow& row, std::span<const int32_t> chosen, float* weights) {
  const float largest = row.logits[chosen.front()];
  double total = 0;
  if (row.rule.renormalizes) {
    for (const int32_t expert : chosen) total += row.Score(expert, largest);
  } else if (row.is_softmax()) {
    for (int expert = 0; expert < row.experts; ++expert) total += row.Score(expert, largest);
  }
  for (const int32_t expert : chosen) {
    *weights++ = row.Weight(row.Score(expert, largest), static_cast<float>(total));
  }
}

}  // namespace

void CpuDevice::Route(Rows logits, RoutingRule rule, const float* bias, Routing out) {
  if (out.per_row == 0) return;
  pool_.ForEach(logits.count, int64_t{16} * logits.width, [&](int row) {
    const int first = row * out.per_row;
    const std::span<int32_t> chosen(out.experts + first, out.per_row);
    if (out.live_rows != nullptr && row >= *out.live_rows) {
      std::ranges::fill(chosen, kElsewhere);
      std::fill_n(out.weights + first, out.per_row, 0.0F);
      return;
    }
    const RouterRow router{logits.row(row), logits.width, rule, bias};
    if (out.table != nullptr) {
      std::copy_n(out.table + ptrdiff_t{out.tokens[row]} * out.per_row, out.per_row,
                  chosen.begin());
    } else {
      Choose(router, chosen);
    }
    float* weight = out.weights + first;
    Weigh(router, chosen, weight);
    for (const int32_t expert : chosen) *weight++ *= out.ScaleOf(expert);
  });
}

// A counting sort. Each offset starts at the end of its group and is walked back to the start.
void CpuDevice::GroupByExpert(const int32_t* experts, int rows, int per_row, ExpertGroups out) {
  const int assignments = rows * per_row;
  std::fill_n(out.offsets, out.experts + 1, 0);
  for (const int32_t expert : std::span(experts, assignments)) {
    if (expert != kElsewhere) ++out.offsets[expert];
  }
  std::partial_sum(out.offsets, out.offsets + out.experts + 1, out.offsets);
  for (int assignment = assignments - 1; assignment >= 0; --assignment) {
    const int32_t expert = experts[assignment];
    const int32_t slot = expert == kElsewhere ? kElsewhere : --out.offsets[expert];
    out.slots[assignment] = slot;
    if (slot != kElsewhere) out.source_rows[slot] = assignment / per_row;
  }
}

}  // namespace conclave::kernels::cpu
