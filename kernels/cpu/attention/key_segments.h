// Shares out work in which all the heads of a row read the same keys. Threads take segments of the
// keys, not heads, so that each key is decoded once and even a single row keeps many threads busy.
// The cuts follow from the row's number of keys alone, so they change no bit between batches.
#pragma once

#include <span>

#include <absl/functional/function_ref.h>

#include "kernels/cpu/attention/latent_rows.h"
#include "kernels/cpu/thread_pool.h"

namespace conclave::kernels::cpu {

// The keys that a thread decodes at a time.
inline constexpr int kSpanKeys = 96;

struct KeySegment {
  const LiveRow& row;
  int begin;
  int end;
  float* results;
};

struct SegmentedWork {
  absl::FunctionRef<int(const LiveRow&)> count_keys;
  int64_t cost_per_key = 0;
  // The size of a segment's results.
  size_t floats_per_segment = 0;
  size_t floats_per_key = 0;
  absl::FunctionRef<void(const KeySegment&)> run;
  // Gets the results of the row's segments, end to end.
  absl::FunctionRef<void(const LiveRow&, std::span<const float>)> finish;
};

void RunInSegments(ThreadPool& pool, SequenceBatch batch, const SegmentedWork& work);

}  // namespace conclave::kernels::cpu
