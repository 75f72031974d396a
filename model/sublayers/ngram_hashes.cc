#include "model/sublayers/ngram_hashes.h"

#include <array>
#include <bit>
#include <limits>

#include <absl/numeric/int128.h>

namespace conclave::model {
namespace {

// NumPy's SeedSequence, for a seed of one word: 256 bits, as four numbers.
std::array<uint64_t, 4> SpreadSeed(uint32_t seed) {
  const auto hash = [](uint32_t value, uint32_t& factor, uint32_t step) {
    value ^= factor;
    factor *= step;
    value *= factor;
    return value ^ value >> 16;
  };
  constexpr uint32_t kPoolStep = 0x931E8875;
  uint32_t factor = 0x43B0D7E5;
  std::array<uint32_t, 4> pool = {seed};
  for (uint32_t& word : pool) word = hash(word, factor, kPoolStep);
  for (const uint32_t& from : pool) {
    for (uint32_t& to : pool) {
      if (&to == &from) continue;
      to = 0xCA01F9DD * to - 0x4973F715 * hash(from, factor, kPoolStep);
      to ^= to >> 16;
    }
  }
  factor = 0x8B51F9DD;
  std::array<uint64_t, 4> spread = {};
  for (size_t word = 0; word < 8; ++word) {
    spread[word / 2] |= uint64_t{hash(pool[word % 4], factor, 0x58F38DED)} << word % 2 * 32;
  }
  return spread;
}

// PCG XSL RR 128/64.
class Pcg64 {
 public:
  explicit Pcg64(const std::array<uint64_t, 4>& seed)
      : increment_(absl::MakeUint128(seed[2], seed[3]) << 1 | 1),
        state_(increment_ + absl::MakeUint128(seed[0], seed[1])) {
    Next();
  }

  // By Lemire's method, as NumPy draws below a bound of more than 32 bits.
  uint64_t Below(uint64_t bound) {
    while (true) {
      const absl::uint128 product = absl::uint128(Next()) * bound;
      if (absl::Uint128Low64(product) >= -bound % bound) return absl::Uint128High64(product);
    }
  }

 private:
  uint64_t Next() {
    state_ = state_ * absl::MakeUint128(0x2360ED051FC65DA4, 0x4385DF649FCCF645) + increment_;
    const uint64_t high = absl::Uint128High64(state_);
    return std::rotr(high ^ absl::Uint128Low64(state_), static_cast<int>(high >> 58));
  }

  absl::uint128 increment_;
  absl::uint128 state_;
};

bool IsPrime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return true;
}

}  // namespace

int64_t LeastPrimeFrom(int64_t least) {
  while (!IsPrime(least)) ++least;
  return least;
}

std::vector<int64_t> EngramMultipliers(int layer, int ids, int count) {
  Pcg64 generator(SpreadSeed(10007 * layer));
  const uint64_t bound = std::numeric_limits<int64_t>::max() / ids / 2;
  std::vector<int64_t> multipliers(count);
  for (int64_t& each : multipliers) each = static_cast<int64_t>(2 * generator.Below(bound) + 1);
  return multipliers;
}

}  // namespace conclave::model
