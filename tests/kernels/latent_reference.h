// Slow, obvious versions of kernels/latent_operations.h, in double precision. The pointers in their
// arguments address host memory.
#pragma once

#include <vector>

#include "kernels/latent_operations.h"
#include "tests/kernels/reference.h"

namespace conclave::kernels::reference {

// Any number of rows, as a cache gives them back.
std::vector<float> RoundLatents(LatentRowFormat format, Floats rows);
// Widens the tolerances of one row by what a cache's rounding may add.
std::vector<Expected> AllowForRounding(LatentRowFormat format, std::vector<Expected> row);

std::vector<Expected> NormAndRotateTail(Floats head, const TailRotation& rotation, Floats factors);

// `values` and `gates` have a row of `token_width` for each position of the sequence.
std::vector<Expected> CompressEntry(Floats values, Floats gates, int token_width,
                                    const Compressor& compressor, int entry);

// `keys` are the visible ones.
std::vector<int32_t> SelectEntries(Floats query, Floats weights, Floats keys, int count);

struct StreamReading {
  std::vector<Expected> returns;
  std::vector<Expected> out;
};
StreamReading ReadStreams(Floats streams, const HyperConnection& connection);
std::vector<Expected> WriteStreams(Floats in, Floats returns, Floats streams);

}  // namespace conclave::kernels::reference
