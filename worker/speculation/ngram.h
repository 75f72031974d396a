// Drafts by looking a sequence's last few tokens up among its earlier ones.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace conclave::worker {

// How many of the last tokens must match, and how many are compared.
struct NgramLengths {
  int shortest = 1;
  int longest = 1;
};

// The `count` tokens that followed the longest match, the latest among equals, or none if nothing
// matches. The sequence is `earlier` and then `latest`. A match near its end is taken to repeat.
std::vector<int32_t> LookUpNgram(std::span<const int32_t> earlier, std::span<const int32_t> latest,
                                 NgramLengths lengths, int count);

}  // namespace conclave::worker
