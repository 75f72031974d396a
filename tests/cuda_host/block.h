// Runs one block at a time, with a fiber for each of its threads.
//
// A warp runs alone until it reaches a barrier or ends, and within it a lane runs alone until it
// reaches a collective. Both orders are drawn anew after every barrier, so that a missing one
// gives a wrong answer rather than a lucky one.
#pragma once

#include <array>
#include <cstddef>
#include <deque>
#include <functional>
#include <random>
#include <span>
#include <string_view>
#include <vector>

#include <boost/context/detail/fcontext.hpp>

#include "tests/cuda_host/execution.h"

namespace conclave::kernels::cuda_host {

// The limits of sm_80.
inline constexpr size_t kMaxThreadsPerBlock = 1024;
inline constexpr size_t kMaxSharedBytes = 163 << 10;

// Computes a warp-wide operation once. It gets each lane's operands, in lane order.
using Collective = void (*)(std::span<void* const> operands);

class Block {
 public:
  // The block of the calling kernel thread.
  static Block& Current();

  Block();
  ~Block();

  // Runs `body` as every thread of the block that blockIdx and blockDim describe.
  void Run(const std::function<void()>& body, size_t shared_bytes, std::minstd_rand& random);

  // The rest is called by the block's threads.
  std::byte* shared_memory() { return shared_; }
  // Fails unless these are 16 aligned bytes of shared memory.
  void CheckSharedRow(const void* row) const;

  void JoinBarrier(Site site) { Arrive({.kind = Stop::Kind::kBarrier, .site = site}); }
  [[gnu::always_inline]] void JoinCollective(Collective collective, void* operands, Site site) {
    operands_[running_->lane] = operands;
    Arrive({.kind = Stop::Kind::kCollective, .collective = collective, .site = site});
  }

  void StartCopy(void* shared, const uint4& data);
  void CommitCopies() { ++running_->open_group; }
  void WaitForCopies(int pending_groups);

 private:
  using Context = boost::context::detail::fcontext_t;

  // Where a thread has stopped.
  struct Stop {
    enum class Kind { kCollective, kBarrier, kEnd } kind = Kind::kEnd;
    Collective collective = nullptr;
    Site site;

    bool operator==(const Stop& other) const {
      return kind == other.kind && collective == other.collective &&
             site.line() == other.site.line();
    }
  };
  struct Copy {
    void* destination;
    uint4 data;
    int group;
  };
  struct Thread {
    Context context = nullptr;
    uint3 index{};
    int lane = 0;
    int open_group = 0;
    // The warp's lanes form a ring, in the order in which they run.
    Thread* next = nullptr;
    std::deque<Copy> copies;
  };

  static void Enter(boost::context::detail::transfer_t from);
  [[noreturn]] static void ReportDivergence(std::string_view rule, const Stop& first,
                                            const Stop& second);
  void PrepareThreads(size_t count);
  Stop RunWarp(std::span<Thread> lanes, std::minstd_rand& random);
  void Arrive(const Stop& stop);
  void Switch(Context* from, Thread* to);

  static constinit thread_local Block* current_;

  std::byte* stacks_;
  std::byte* shared_;
  size_t shared_bytes_ = 0;
  std::vector<Thread> threads_;
  const std::function<void()>* body_ = nullptr;
  Context scheduler_ = nullptr;

  // The warp that is running.
  Thread* running_ = nullptr;
  size_t lane_count_ = 0;
  size_t arrived_ = 0;
  Stop stop_;
  std::array<void*, kWarpSize> operands_{};
};

// These are inlined because, after a switch, the processor mispredicts every return.
[[gnu::always_inline]] inline void Block::Arrive(const Stop& stop) {
  if (arrived_ == 0) stop_ = stop;
  if (stop != stop_) {
    ReportDivergence("every lane of a warp must reach the same barrier or collective", stop_, stop);
  }
  if (++arrived_ < lane_count_) return Switch(&running_->context, running_->next);
  arrived_ = 0;
  if (stop.kind != Stop::Kind::kCollective) return Switch(&running_->context, nullptr);
  stop.collective({operands_.data(), lane_count_});
}

// Suspends the caller into `from`, and resumes `to`, or the scheduler if that is null.
[[gnu::always_inline]] inline void Block::Switch(Context* from, Thread* to) {
  running_ = to;
  if (to != nullptr) threadIdx = to->index;
  const auto resumer =
      boost::context::detail::jump_fcontext(to != nullptr ? to->context : scheduler_, from);
  *static_cast<Context*>(resumer.data) = resumer.fctx;
}

}  // namespace conclave::kernels::cuda_host
