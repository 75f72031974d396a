// The working memory of GQA and MLA.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/scratch.h"

namespace conclave::kernels::cuda {

// The attention kernels leave the sequences with at least `row_limit` rows to a library.
inline constexpr int kNoRowLimit = INT32_MAX;

// In GQA, a sequence with up to so many queries for each key head goes to blocks of one warp.
inline constexpr int kMaxNarrowQueries = 16;

struct AttentionMemory {
  // The kernels take up to all of a thread's 255 registers, so a multiprocessor holds no more.
  static constexpr int kResidentThreads = 256;
  static constexpr int kMostSumsOfAThread = 128;
  static constexpr int kTaskCounters = 2;

  static constexpr size_t ParkedBytes(int multiprocessors) {
    return sizeof(float) * kMostSumsOfAThread * kResidentThreads * multiprocessors;
  }

  Scratch scratch;  // for the partial results of splits that have a block each
  int multiprocessors = 0;
  // ParkedBytes, where a thread keeps its sums over earlier splits while it adds up the next.
  float* parked = nullptr;
  uint32_t* task_counters = nullptr;  // one for each launch; zero before and after an operation
};

}  // namespace conclave::kernels::cuda
