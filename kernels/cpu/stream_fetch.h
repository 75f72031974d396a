// Prefetching for weights, which are read once from start to end.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

namespace conclave::cpu {

inline constexpr int kLineBytes = 64;
// How far a multiply fetches its weights ahead: more than memory delivers during one miss.
inline constexpr int kPrefetchBytes = 4096;

// An Intel core's own prefetcher follows each page apart, and gets a quarter more from memory when
// it follows several. So there, the lines of a few pages are fetched by turns. AMD's does best with
// one or two streams, and all of its offsets are zero.
struct FetchOrder {
  static constexpr int kPages = 4;
  static constexpr int kPageLines = 4096 / kLineBytes;
  static constexpr int kLines = kPages * kPageLines;

  static FetchOrder AcrossPages();

  // From each line of an aligned window to the one that is fetched in its place.
  std::array<uint16_t, kLines> offsets = {};
};

extern const FetchOrder kFetchOrder;

// Prefetches the line at `from`, or a later one. Calls for consecutive lines leave none out, once
// they are a few pages under way. Unless it is inlined early, GCC finds no effect and drops it.
[[gnu::always_inline]] inline void FetchFromStream(const std::byte* from) {
  const size_t line = reinterpret_cast<uintptr_t>(from) / kLineBytes % FetchOrder::kLines;
  __builtin_prefetch(from + kFetchOrder.offsets[line]);
}

}  // namespace conclave::cpu
