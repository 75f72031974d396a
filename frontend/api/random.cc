#include "frontend/api/random.h"

#include <random>

#include <fmt/core.h>

namespace conclave::frontend {

uint64_t RandomBits() {
  thread_local std::mt19937_64 generator = [] {
    std::random_device entropy;
    std::seed_seq seeds{entropy(), entropy(), entropy(), entropy()};
    return std::mt19937_64(seeds);
  }();
  return generator();
}

std::string RandomId(std::string_view prefix) {
  return fmt::format("{}{:016x}{:016x}", prefix, RandomBits(), RandomBits());
}

}  // namespace conclave::frontend
