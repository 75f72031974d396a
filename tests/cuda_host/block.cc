#include "tests/cuda_host/block.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <string>

#include <sanitizer/asan_interface.h>

#include "tests/cuda_host/memory.h"
#include "tests/cuda_host/violation.h"

// NOLINTBEGIN(readability-identifier-naming): names that CUDA and AddressSanitizer chose.
constinit thread_local uint3 threadIdx{}, blockIdx{};
constinit thread_local dim3 blockDim, gridDim;
extern "C" int __asan_option_detect_stack_use_after_return;
// NOLINTEND(readability-identifier-naming)

namespace conclave::kernels::cuda_host {
namespace {

using boost::context::detail::make_fcontext;
using boost::context::detail::transfer_t;

// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t kStackBytes = (128 << 10) + 7 * 64;
constexpr size_t kAllStacksBytes = kMaxThreadsPerBlock * kStackBytes;
// Shared memory lies between poisoned margins, and is aligned no better than promised.
constexpr size_t kSharedMargin = (256 << 10) + 128;
constexpr size_t kSharedRegionBytes = kMaxSharedBytes + 2 * kSharedMargin;

}  // namespace

constinit thread_local Block* Block::current_ = nullptr;

Block& Block::Current() {
  if (current_ == nullptr) Violation("only a kernel may call a device function");
  return *current_;
}

Block::Block()
    : stacks_(Reserve(kAllStacksBytes, PROT_READ | PROT_WRITE)),
      shared_(Reserve(kSharedRegionBytes, PROT_READ | PROT_WRITE) + kSharedMargin) {
  __asan_poison_memory_region(shared_ - kSharedMargin, kSharedRegionBytes);
  // That check moves frames to a pool for each OS thread, which a thousand fibers exhaust.
  __asan_option_detect_stack_use_after_return = 0;
}

Block::~Block() {
  __asan_unpoison_memory_region(shared_ - kSharedMargin, kSharedRegionBytes);
  munmap(shared_ - kSharedMargin, kSharedRegionBytes);
  munmap(stacks_, kAllStacksBytes);
}

void Block::Run(const std::function<void()>& body, size_t shared_bytes, std::minstd_rand& random) {
  if (shared_bytes != shared_bytes_) {
    __asan_poison_memory_region(shared_, kMaxSharedBytes);
    __asan_unpoison_memory_region(shared_, shared_bytes);
    shared_bytes_ = shared_bytes;
  }
  std::memset(shared_, kPoisonByte, shared_bytes);
  body_ = &body;
  const size_t count = size_t{blockDim.x} * blockDim.y * blockDim.z;
  PrepareThreads(count);

  std::array<size_t, kMaxThreadsPerBlock / kWarpSize> all_warps;
  const std::span warps(all_warps.data(), (count + kWarpSize - 1) / kWarpSize);
  std::iota(warps.begin(), warps.end(), 0);
  current_ = this;
  Stop first;
  do {
    std::shuffle(warps.begin(), warps.end(), random);
    for (const size_t warp : warps) {
      const size_t begin = warp * kWarpSize;
      const Stop stop =
          RunWarp({&threads_[begin], std::min<size_t>(kWarpSize, count - begin)}, random);
      if (warp == warps.front()) first = stop;
      if (stop != first)
        ReportDivergence("every thread of a block must reach the same barrier", first, stop);
    }
  } while (first.kind != Stop::Kind::kEnd);
  current_ = nullptr;
}

void Block::PrepareThreads(size_t count) {
  if (threads_.size() < count) threads_.resize(count);
  for (unsigned i = 0; i < count; ++i) {
    Thread& thread = threads_[i];
    thread.context = make_fcontext(stacks_ + (i + 1) * kStackBytes, kStackBytes, Enter);
    thread.index = {i % blockDim.x, i / blockDim.x % blockDim.y, i / blockDim.x / blockDim.y};
    thread.lane = static_cast<int>(i % kWarpSize);
    thread.open_group = 0;
    thread.copies.clear();
  }
}

Block::Stop Block::RunWarp(std::span<Thread> lanes, std::minstd_rand& random) {
  // Inserting each lane after a random earlier one makes every ring equally likely.
  lanes[0].next = lanes.data();
  for (size_t i = 1; i < lanes.size(); ++i) {
    lanes[i].next = std::exchange(lanes[random() % i].next, &lanes[i]);
  }
  lane_count_ = lanes.size();
  Switch(&scheduler_, &lanes[random() % lanes.size()]);
  return stop_;
}

void Block::Enter(transfer_t from) {
  *static_cast<Context*>(from.data) = from.fctx;
  Block& block = Current();
  (*block.body_)();
  block.Arrive({.kind = Stop::Kind::kEnd});
}

void Block::ReportDivergence(std::string_view rule, const Stop& first, const Stop& second) {
  const auto describe = [](const Stop& stop) -> std::string {
    if (stop.kind == Stop::Kind::kEnd) return "has returned";
    return fmt::format("is at {}:{}", stop.site.file_name(), stop.site.line());
  };
  Violation("{}: in block ({}, {}, {}), one {} and another {}", rule, blockIdx.x, blockIdx.y,
            blockIdx.z, describe(first), describe(second));
}

void Block::CheckSharedRow(const void* row) const {
  const ptrdiff_t offset = static_cast<const std::byte*>(row) - shared_;
  if (offset < 0 || static_cast<size_t>(offset) + sizeof(uint4) > shared_bytes_) {
    Violation("ldmatrix and cp.async must stay inside shared memory: offset {} of {} bytes", offset,
              shared_bytes_);
  }
  if (offset % sizeof(uint4) != 0) {
    Violation("ldmatrix and cp.async need addresses aligned to 16 bytes: offset {}", offset);
  }
}

void Block::StartCopy(void* shared, const uint4& data) {
  CheckSharedRow(shared);
  // The copy may land at any time before its wait, so neither old nor new data can be relied on.
  std::memset(shared, kPoisonByte, sizeof(data));
  running_->copies.push_back({shared, data, running_->open_group});
}

void Block::WaitForCopies(int pending_groups) {
  std::deque<Copy>& copies = running_->copies;
  while (!copies.empty() && copies.front().group < running_->open_group - pending_groups) {
    std::memcpy(copies.front().destination, &copies.front().data, sizeof(uint4));
    copies.pop_front();
  }
}

std::byte* BlockSharedMemory() { return Block::Current().shared_memory(); }
void SynchronizeBlock(Site site) { Block::Current().JoinBarrier(site); }
void StartCopy(void* shared, const uint4& data) { Block::Current().StartCopy(shared, data); }
void CommitCopies() { Block::Current().CommitCopies(); }
void WaitForCopies(int pending_groups) { Block::Current().WaitForCopies(pending_groups); }

}  // namespace conclave::kernels::cuda_host
