#include "kernels/cpu/attention/key_segments.h"

#include <algorithm>
#include <vector>

#include "kernels/cpu/scratch.h"

namespace conclave::kernels::cpu {
namespace {

// Each segment costs a pass over the queries and another over its results.
constexpr int kLeastSegmentKeys = 2 * kSpanKeys;
constexpr int kMostSegments = 16;
// Rows are taken in waves, whose results pass this size by at most one row's.
constexpr size_t kWaveFloatsPerThread = 1 << 19;

struct SplitRow {
  LiveRow row;
  int keys;
  size_t first_result;

  int segment_keys() const {
    return std::max(kLeastSegmentKeys, RoundUp(DivideRoundingUp(keys, kMostSegments), kSpanKeys));
  }
  int segments() const { return DivideRoundingUp(keys, segment_keys()); }

  size_t ResultsBefore(int segment, const SegmentedWork& work) const {
    return segment * work.floats_per_segment +
           std::min(segment * segment_keys(), keys) * work.floats_per_key;
  }
  size_t Results(const SegmentedWork& work) const { return ResultsBefore(segments(), work); }
};

void RunWave(ThreadPool& pool, std::span<const SplitRow> wave, const SegmentedWork& work,
             std::span<float> results) {
  const int rows = static_cast<int>(wave.size());
  pool.ForEachTask(
      rows,
      [&](int index) -> ThreadPool::JobSize {
        return {.tasks = wave[index].segments(), .cost = wave[index].keys * work.cost_per_key};
      },
      [&](int index, int segment) {
        const SplitRow& split = wave[index];
        const int begin = segment * split.segment_keys();
        work.run({split.row, begin, std::min(begin + split.segment_keys(), split.keys),
                  &results[split.first_result + split.ResultsBefore(segment, work)]});
      });
  pool.ForEach(rows, std::ssize(results) / rows, [&](int index) {
    const SplitRow& split = wave[index];
    work.finish(split.row, results.subspan(split.first_result, split.Results(work)));
  });
}

}  // namespace

void RunInSegments(ThreadPool& pool, SequenceBatch batch, const SegmentedWork& work) {
  thread_local std::vector<SplitRow> wave;
  thread_local std::vector<float> results;
  // They grow with the context. The system commits only what is used.
  results.reserve(2 * kWaveFloatsPerThread * pool.threads());
  size_t floats = 0;
  const auto run_wave = [&] {
    RunWave(pool, wave, work, {AlignedRoom(results, floats), floats});
    wave.clear();
    floats = 0;
  };
  for (const SequenceRows& sequence : std::span(batch.sequences, batch.count)) {
    for (int index = 0; index < sequence.row_count; ++index) {
      const LiveRow row = RowOf(sequence, index);
      wave.push_back({row, work.count_keys(row), floats});
      floats += wave.back().Results(work);
      if (floats >= kWaveFloatsPerThread * pool.threads()) run_wave();
    }
  }
  if (!wave.empty()) run_wave();
}

}  // namespace conclave::kernels::cpu
