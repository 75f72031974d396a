// Prefetching for weights, which are read once from start to end.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "base/arithmetic.h"

namespace conclave::kernels::cpu {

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
  // From that one to the next.
  ptrdiff_t stride = kLineBytes;
};

extern const FetchOrder kFetchOrder;

// Prefetches as many lines as `Bytes` fill, at `from` or later. Calls for consecutive pieces leave
// none out, once they are a few pages under way. Unless this is inlined early, GCC finds that it
// has no effect and drops it.
template <int Bytes>
[[gnu::always_inline]] inline void FetchFromStream(const std::byte* from) {
  constexpr int kLines = DivideRoundingUp(Bytes, kLineBytes);
  static_assert(FetchOrder::kPages % kLines == 0);
  if (kLines > 1) from -= reinterpret_cast<uintptr_t>(from) % Bytes;
  from += kFetchOrder.offsets[reinterpret_cast<uintptr_t>(from) / kLineBytes % FetchOrder::kLines];
#pragma GCC unroll 4
  for (int line = 0; line < kLines; ++line) __builtin_prefetch(from + line * kFetchOrder.stride);
}

}  // namespace conclave::kernels::cpu
