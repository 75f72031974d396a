#include "kernels/cpu/cpu_device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include <hwy/targets.h>

#include "base/status.h"
#include "kernels/cpu/operations.h"
#include "kernels/cpu/sampling.h"

namespace conclave::kernels {
namespace cpu {
namespace {

// Smaller allocations come from the heap, since a process may have only so many mappings.
constexpr size_t kSmallestMapping = 256 << 10;
constexpr size_t kHugePageBytes = 2 << 20;
// Beyond any address space, yet safe to round up.
constexpr size_t kLargestAllocation = size_t{1} << 60;

DeviceMemory AllocateOnHeap(size_t bytes) {
  const size_t rounded = RoundUp(std::max<size_t>(bytes, 1), kDeviceAlignment);
  return {static_cast<std::byte*>(std::aligned_alloc(kDeviceAlignment, rounded)), std::free};
}

// The mapping starts on a huge page, and ends where it must: the system then backs only whole huge
// pages with them, and resident memory is never more than was asked for. Huge pages make
// loading faster, with far fewer faults, but would commit a cache long before its use.
DeviceMemory AllocateMapping(size_t bytes, Device::Usage usage) {
  const bool growing = usage == Device::Usage::kGrowing;
  const size_t length = RoundUp<size_t>(bytes, sysconf(_SC_PAGESIZE));
  void* reserved = mmap(nullptr, length + kHugePageBytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | (growing ? MAP_NORESERVE : 0), -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  const size_t skipped = -reinterpret_cast<uintptr_t>(reserved) % kHugePageBytes;
  std::byte* start = static_cast<std::byte*>(reserved) + skipped;
  if (skipped > 0) munmap(reserved, skipped);
  munmap(start + length, kHugePageBytes - skipped);
  madvise(start, length, growing ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  return {start, [length](std::byte* memory) { munmap(memory, length); }};
}

// Highway dispatches to the lowest bit among the targets that are both compiled and supported.
std::string_view InstructionSetName() {
  const int64_t targets = hwy::SupportedTargets() & HWY_TARGETS;
  const int64_t best = targets == 0 ? HWY_STATIC_TARGET : targets & -targets;
#if HWY_ARCH_X86
  // VNNI sums FP4 in longer spans, which changes the last bits.
  if (best == HWY_AVX3) return __builtin_cpu_supports("avx512vnni") ? "AVX-512 VNNI" : "AVX-512";
#endif
  return hwy::TargetName(best);
}

}  // namespace

CpuDevice::CpuDevice(int threads, Activations activations)
    : pool_(threads),
      sampling_(std::make_unique<CpuSampling>(pool_)),
      activations_(activations),
      description_(fmt::format("{}, {} thread{}", InstructionSetName(), pool_.threads(),
                               pool_.threads() == 1 ? "" : "s")) {}

CpuDevice::~CpuDevice() = default;

absl::StatusOr<DeviceMemory> CpuDevice::Allocate(size_t bytes, Usage usage) {
  if (bytes <= kLargestAllocation) {
    DeviceMemory memory =
        bytes < kSmallestMapping ? AllocateOnHeap(bytes) : AllocateMapping(bytes, usage);
    if (memory != nullptr) return memory;
  }
  return ResourceExhausted("cannot allocate {} MiB of host memory",
                           std::max<size_t>(bytes >> 20, 1));
}

void CpuDevice::Upload(std::span<const std::byte> from, std::byte* to) {
  std::ranges::copy(from, to);
}

void CpuDevice::Download(const std::byte* from, std::span<std::byte> to) {
  std::copy_n(from, to.size(), to.data());
}

void CpuDevice::CopyBytes(const ByteCopy* copies, int count) {
  for (const auto& [from, to, bytes] : std::span(copies, count)) std::copy_n(from, bytes, to);
}

}  // namespace cpu

std::unique_ptr<Device> MakeCpuDevice(int threads, Activations activations) {
  return std::make_unique<cpu::CpuDevice>(threads, activations);
}

}  // namespace conclave::kernels
