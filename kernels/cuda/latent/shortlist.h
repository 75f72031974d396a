// Keeps the best of a stream of entries, in shared memory whose size does not depend on their
// number.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/runtime/collectives.h"
#include "kernels/cuda/sampling/logit_search.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

struct Candidate {
  float index_score = 0;  // never NaN
  int32_t entry = kNoEntry;
};

// All kThreads of a block make each call. Entries must be offered in ascending order, by call and
// then by thread, and they stay in that order. Among equal index scores the earlier entry wins.
class Shortlist {
 public:
  static constexpr int kThreads = 128;

  // It takes so much from the start of shared memory, a multiple of 16.
  static constexpr size_t SharedBytes(int count) {
    return SearchSharedBytes(kThreads) + sizeof(Candidate) * Capacity(count);
  }

  __device__ explicit Shortlist(int count) : count_(count) {}

  // kNoEntry is ignored.
  __device__ void Offer(Candidate candidate) {
    if (size_ + kThreads > Capacity(count_)) Prune();
    const bool kept =
        candidate.entry != kNoEntry && (!has_floor_ || candidate.index_score > floor_);
    const Tally tally = CountInBlock(kept ? 1 : 0);
    if (kept) Put(size_ + tally.before, candidate);
    size_ += tally.total;
  }

  // Calls write(index, candidate) for each of the `count` places. Those left over get kNoEntry.
  template <typename Write>
  __device__ void Finish(Write write) {
    if (size_ > count_) Prune();
    __syncthreads();
    for (int index = ThreadIndex(); index < count_; index += kThreads) write(index, Get(index));
  }

 private:
  struct Tally {
    int before;  // over the earlier threads
    int total;
  };

  static constexpr int Capacity(int count) { return 2 * (count + kThreads); }

  __device__ static Tally CountInBlock(int value) {
    const int in_warp = WarpRunningSum(value);
    const int of_warp = ShareAmongWarps(in_warp, 0);
    const int running = WarpRunningSum(of_warp);
    return {in_warp - value + __shfl_sync(kAllLanes, running - of_warp, WarpIndex()),
            __shfl_sync(kAllLanes, running, kLanes - 1)};
  }

  __device__ static float* index_scores() {
    return reinterpret_cast<float*>(SharedMemory<std::byte>() + SearchSharedBytes(kThreads));
  }
  __device__ int32_t* entries() const {
    return reinterpret_cast<int32_t*>(index_scores() + Capacity(count_));
  }
  __device__ Candidate Get(int index) const {
    return index < size_ ? Candidate{index_scores()[index], entries()[index]} : Candidate{};
  }
  __device__ void Put(int index, Candidate candidate) const {
    index_scores()[index] = candidate.index_score;
    entries()[index] = candidate.entry;
  }

  // Leaves the best count_. A candidate moves only towards the front, over ones already read.
  __device__ void Prune() {
    // One tally counts the index scores above the floor, and in its upper half those that equal it.
    constexpr int kTie = 1 << 16;
    const Threshold threshold =
        FindThreshold({index_scores(), size_, nullptr}, -kInfinity, kInfinity, count_,
                      [](float /*index_score*/) { return uint64_t{1}; });
    const int kept_ties = static_cast<int>(threshold.from_ties);
    floor_ = threshold.logit;
    has_floor_ = true;
    int so_far = 0;
    for (int first = 0; first < size_; first += kThreads) {
      const Candidate own = Get(first + ThreadIndex());
      const bool above = own.entry != kNoEntry && own.index_score > floor_;
      const bool ties = own.entry != kNoEntry && own.index_score == floor_;
      const Tally tally = CountInBlock((above ? 1 : 0) + (ties ? kTie : 0));
      const int before = so_far + tally.before;
      if (above || (ties && before / kTie < kept_ties)) {
        Put(before % kTie + min(before / kTie, kept_ties), own);
      }
      so_far += tally.total;
    }
    size_ = count_;
  }

  int count_;
  int size_ = 0;
  bool has_floor_ = false;
  float floor_ = 0;  // a later entry must exceed it
};

}  // namespace conclave::kernels::cuda
