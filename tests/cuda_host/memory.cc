#include "tests/cuda_host/memory.h"

#include <signal.h>
#include <sys/mman.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include <sanitizer/asan_interface.h>

#include "tests/cuda_host/devices.h"
#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

constexpr size_t kArenaBytes = size_t{16} << 30;
// A multiple of every page size.
constexpr size_t kMarginBytes = 64 << 10;
// CUDA promises this much, so an allocation gets no more.
constexpr size_t kAlignment = 256;

struct Allocation {
  size_t bytes;
  int device;
};

// An allocation with its margins.
size_t SlotBytes(size_t bytes) { return (bytes / kMarginBytes + 3) * kMarginBytes; }
std::byte* SlotOf(std::byte* data) { return data - kAlignment - kMarginBytes; }

struct Arena {
  std::byte* const begin;
  std::byte* cursor = begin;
  std::map<std::byte*, Allocation, std::less<>> allocations;

  bool Contains(const void* address) const {
    return reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(begin) < kArenaBytes;
  }

  // The first free slot at or after `slot`, or null.
  std::byte* FindSlot(std::byte* slot, size_t slot_bytes) const {
    for (const auto& [data, allocation] : allocations) {
      if (slot + slot_bytes <= SlotOf(data)) break;
      slot = std::max(slot, SlotOf(data) + SlotBytes(allocation.bytes));
    }
    return slot + slot_bytes <= begin + kArenaBytes ? slot : nullptr;
  }
};

// Keeps threads out of the device's arena unless they have entered. A protection key does that for
// each thread, and for free. Without one, the arena is open to all while any thread is inside, and
// because closing it walks its page tables, it stays open for a while after a slow closing.
class Gate {
 public:
  explicit Gate(std::byte* arena) : arena_(arena) {
    if (key_ >= 0) pkey_mprotect(arena_, kArenaBytes, PROT_READ | PROT_WRITE, key_);
  }

  void Enter() {
    if (key_ >= 0) return static_cast<void>(pkey_set(key_, 0));
    const std::lock_guard lock(mutex_);
    ++inside_;
    if (!std::exchange(open_, true)) mprotect(arena_, kArenaBytes, PROT_READ | PROT_WRITE);
  }

  void Leave() {
    if (key_ >= 0) return static_cast<void>(pkey_set(key_, PKEY_DISABLE_ACCESS));
    const std::lock_guard lock(mutex_);
    const Clock::time_point start = Clock::now();
    if (--inside_ > 0 || start < next_closing_) return;
    mprotect(arena_, kArenaBytes, PROT_NONE);
    open_ = false;
    const Clock::duration cost = Clock::now() - start;
    if (cost > std::chrono::microseconds(200)) next_closing_ = start + 30 * cost;
  }

 private:
  using Clock = std::chrono::steady_clock;

  std::byte* const arena_;
  const int key_ = pkey_alloc(0, PKEY_DISABLE_ACCESS);
  std::mutex mutex_;
  int inside_ = 0;
  bool open_ = false;
  Clock::time_point next_closing_;
};

// Never destroyed, because streams may outlive main.
struct Memory {
  std::mutex mutex;
  Arena device{Reserve(kArenaBytes, PROT_NONE)};
  Arena pinned{Reserve(kArenaBytes, PROT_READ | PROT_WRITE)};
  std::map<int, size_t> device_bytes;
  std::map<const std::byte*, size_t> registered;
  Gate gate{device.begin};

  Arena& Of(MemoryKind kind) { return kind == MemoryKind::kDevice ? device : pinned; }
}& memory = *new Memory;

struct sigaction previous_fault_action;

void OnFault(int /*signal*/, siginfo_t* fault, void* /*context*/) {
  if (memory.device.Contains(fault->si_addr)) {
    Violation("the host cannot access device memory: it touched {}", fault->si_addr);
  }
  // The access is repeated, and faults into the earlier handler.
  sigaction(SIGSEGV, &previous_fault_action, nullptr);
}

[[gnu::constructor]] void CatchFaults() {
  struct sigaction action = {};
  action.sa_sigaction = OnFault;
  action.sa_flags = SA_SIGINFO | SA_ONSTACK;
  sigaction(SIGSEGV, &action, &previous_fault_action);
}

std::byte* Claim(MemoryKind kind, size_t bytes, int device) {
  const std::lock_guard lock(memory.mutex);
  if (bytes > kArenaBytes) return nullptr;
  size_t& used = memory.device_bytes[device];
  if (kind == MemoryKind::kDevice && used + bytes > DeviceMemoryBytes()) return nullptr;
  // Moving on through the arena keeps freed addresses guarded for as long as possible.
  Arena& arena = memory.Of(kind);
  std::byte* slot = arena.FindSlot(arena.cursor, SlotBytes(bytes));
  if (slot == nullptr) slot = arena.FindSlot(arena.begin, SlotBytes(bytes));
  if (slot == nullptr) return nullptr;
  arena.cursor = slot + SlotBytes(bytes);
  if (kind == MemoryKind::kDevice) used += bytes;
  std::byte* data = slot + kMarginBytes + kAlignment;
  arena.allocations[data] = {bytes, device};
  return data;
}

}  // namespace

std::byte* Reserve(size_t bytes, int protection) {
  void* begin =
      mmap(nullptr, bytes, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (begin == MAP_FAILED) {
    std::perror("the CUDA host harness cannot reserve address space");
    std::abort();
  }
  return static_cast<std::byte*>(begin);
}

MemoryKind KindOf(const void* address) {
  if (memory.device.Contains(address)) return MemoryKind::kDevice;
  return memory.pinned.Contains(address) ? MemoryKind::kPinned : MemoryKind::kPageable;
}

void* Allocate(MemoryKind kind, size_t bytes, int device) {
  std::byte* data = Claim(kind, bytes, device);
  if (data == nullptr) return nullptr;
  __asan_poison_memory_region(SlotOf(data), SlotBytes(bytes));
  __asan_unpoison_memory_region(data, bytes);
  const DeviceAccess access;
  return std::memset(data, kPoisonByte, bytes);
}

void Free(MemoryKind kind, void* address) {
  const std::lock_guard lock(memory.mutex);
  const auto freed = memory.Of(kind).allocations.extract(static_cast<std::byte*>(address));
  if (freed.empty()) {
    Violation("memory is freed once, by the call that matches its allocation: found {}", address);
  }
  const auto [bytes, device] = freed.mapped();
  if (kind == MemoryKind::kDevice) memory.device_bytes[device] -= bytes;
  __asan_poison_memory_region(SlotOf(freed.key()), SlotBytes(bytes));
  madvise(SlotOf(freed.key()), SlotBytes(bytes), MADV_DONTNEED);
}

size_t AllocatedDeviceBytes(int device) {
  const std::lock_guard lock(memory.mutex);
  return memory.device_bytes[device];
}

bool Register(const void* address, size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(address);
  const std::lock_guard lock(memory.mutex);
  for (const auto& [other, other_bytes] : memory.registered) {
    if (other < begin + bytes && begin < other + other_bytes) return false;
  }
  return memory.registered.emplace(begin, bytes).second;
}

bool IsRegistered(const void* address) {
  const auto* byte = static_cast<const std::byte*>(address);
  const std::lock_guard lock(memory.mutex);
  auto after = memory.registered.upper_bound(byte);
  if (after == memory.registered.begin()) return false;
  const auto& [begin, bytes] = *--after;
  return byte < begin + bytes;
}

bool Unregister(const void* address) {
  const std::lock_guard lock(memory.mutex);
  return memory.registered.erase(static_cast<const std::byte*>(address)) > 0;
}

void CheckAllocated(std::string_view what, const void* address, size_t bytes) {
  const auto* begin = static_cast<const std::byte*>(address);
  const std::lock_guard lock(memory.mutex);
  const auto& allocations = memory.Of(KindOf(address)).allocations;
  if (auto after = allocations.upper_bound(begin); after != allocations.begin()) {
    const auto& [data, allocation] = *--after;
    if (bytes <= allocation.bytes && begin + bytes <= data + allocation.bytes) return;
  }
  Violation("{} must lie within one allocation of device or pinned memory: found {} bytes at {}",
            what, bytes, address);
}

DeviceAccess::DeviceAccess() { memory.gate.Enter(); }
DeviceAccess::~DeviceAccess() { memory.gate.Leave(); }

}  // namespace conclave::kernels::cuda_host
