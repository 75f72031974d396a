// Chooses the compressed entries that each row attends to.
#include <algorithm>
#include <cmath>
#include <functional>
#include <limits>
#include <numeric>
#include <vector>

#include "kernels/cpu/attention/key_segments.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/scratch.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/attention/entry_selection.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/attention/latent_scores-inl.h"

HWY_BEFORE_NAMESPACE();
namespace conclave::kernels::cpu::HWY_NAMESPACE {
namespace {

// A NaN index score becomes the least, so that the index scores have an order.
void MeasureIndexScores(const EntrySearch& search, const KeySegment& segment) {
  const int heads = search.heads();
  const LiveRow& row = segment.row;
  thread_local std::vector<float> weights;
  weights.assign(RoundUp(heads, kLanes), 0);
  for (int head = 0; head < heads; ++head) {
    weights[head] = search.weights.data != nullptr ? search.weights.row(row.index)[head] : 1;
  }
  LatentScorer scorer(search.queries.row(row.index), heads, search.keys.format.width);
  float* index_scores = segment.results;
  for (int first = segment.begin; first < segment.end; first += kSpanKeys) {
    const int keys = std::min(kSpanKeys, segment.end - first);
    scorer.Score({first, first + keys}, [&](int item) {
      const int entry = search.EntryOf(row.index, item);
      return StoredLatent{FindLatent(search.keys, row.sequence, entry), search.keys.format};
    });
    for (int key = 0; key < keys; ++key) {
      Vector sums = Splat(0);
      for (int head = 0; head < heads; head += kLanes) {
        sums = hn::MulAdd(Load(&weights[head]), hn::Max(Splat(0), scorer.Scores(key, head)), sums);
      }
      const float index_score = SumOf(sums);
      *index_scores++ = std::isnan(index_score) ? -kInfinity : index_score;
    }
  }
}

}  // namespace
}  // namespace conclave::kernels::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace conclave::kernels::cpu {
namespace {

HWY_EXPORT(MeasureIndexScores);

// There are more index scores than places.
void KeepBest(std::span<const float> index_scores, std::span<int32_t> best) {
  thread_local std::vector<float> scratch;
  const std::span<float> ranked = Room(scratch, index_scores.size());
  std::ranges::copy(index_scores, ranked.begin());
  const auto end = ranked.begin() + std::ssize(best);
  std::nth_element(ranked.begin(), end - 1, ranked.end(), std::greater());
  const float least = end[-1];
  ptrdiff_t ties_left = std::count(ranked.begin(), end, least);
  auto place = best.begin();
  for (int32_t entry = 0; place != best.end(); ++entry) {
    if (index_scores[entry] > least || (index_scores[entry] == least && ties_left-- > 0))
      *place++ = entry;
  }
}

// The best index score of each block. They last until the thread's next call.
std::span<const float> RankBlocks(std::span<const float> index_scores, size_t block_rows) {
  thread_local std::vector<float> blocks;
  blocks.assign(DivideRoundingUp(index_scores.size(), block_rows), -INFINITY);
  for (size_t entry = 0; entry < index_scores.size(); ++entry) {
    float& best = blocks[entry / block_rows];
    best = std::max(best, std::min(index_scores[entry], std::numeric_limits<float>::max()));
  }
  blocks.back() = INFINITY;
  return blocks;
}

}  // namespace

void CpuDevice::SelectEntries(const EntrySearch& search, SequenceBatch batch, int32_t* out) {
  if (search.count == 0) return;
  std::fill_n(out, ptrdiff_t{search.queries.count} * search.count, kNoEntry);
  // While every visible entry has a place, none needs an index score.
  const auto count_keys = [&](const LiveRow& row) {
    const int visible = CountVisible(search.keys, row.position);
    return search.Choices(visible) > search.count ? search.Items(visible) : 0;
  };
  const auto measure = [&](const KeySegment& segment) {
    HWY_DYNAMIC_DISPATCH(MeasureIndexScores)(search, segment);
  };
  const auto select = [&](const LiveRow& row, std::span<const float> index_scores) {
    const int choices = search.Choices(CountVisible(search.keys, row.position));
    const std::span best(out + ptrdiff_t{row.index} * search.count,
                         std::min(choices, search.count));
    if (index_scores.empty()) {
      std::iota(best.begin(), best.end(), 0);
    } else {
      KeepBest(search.ranks_blocks ? RankBlocks(index_scores, search.block_rows) : index_scores,
               best);
    }
    for (int32_t& item : best) item = search.EntryOf(row.index, item);
  };
  RunInSegments(pool_, batch,
                {.count_keys = count_keys,
                 .cost_per_key = search.queries.width,
                 .floats_per_key = 1,
                 .run = measure,
                 .finish = select});
}

}  // namespace conclave::kernels::cpu
#endif
