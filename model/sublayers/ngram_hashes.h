// The constants of n-gram hashes that a checkpoint does not store.
#pragma once

#include <cstdint>
#include <vector>

namespace conclave::model {

// `least` is at least 2.
int64_t LeastPrimeFrom(int64_t least);

// Odd numbers whose products with any of `ids` ids fit 63 bits. DeepSeek's code draws them from
// NumPy's default_rng(10007 * layer), which this reproduces.
std::vector<int64_t> EngramMultipliers(int layer, int ids, int count);

}  // namespace conclave::model
