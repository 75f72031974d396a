#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace conclave::grammar {

// A vocabulary by its tokens' beginnings. Tokens are known by their places in the sorted list.
struct TokenTree {
  struct Node {
    int32_t first_child = 0;
    int32_t end_child = 0;
    // The tokens that end here. Several may have one spelling.
    int32_t first_token = 0;
    int32_t end_token = 0;
  };

  // As XGrammar has them: ids and spellings, sorted by the latter.
  explicit TokenTree(const std::vector<std::pair<int32_t, std::string>>& sorted);

  std::vector<Node> nodes;     // the first is the root
  std::vector<uint8_t> bytes;  // what leads to each
};

}  // namespace conclave::grammar
