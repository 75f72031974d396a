#include "grammar/tables/token_tree.h"

#include <cstddef>
#include <deque>

namespace conclave::grammar {

TokenTree::TokenTree(const std::vector<std::pair<int32_t, std::string>>& sorted) : bytes(1) {
  // The tokens below a node that has yet to be made.
  struct Branch {
    int32_t first;
    int32_t end;
    size_t depth;
  };
  std::deque<Branch> pending = {{0, static_cast<int32_t>(sorted.size()), 0}};
  for (; !pending.empty(); pending.pop_front()) {
    auto [token, end, depth] = pending.front();
    Node node{.first_child = static_cast<int32_t>(bytes.size()), .first_token = token};
    while (token < end && sorted[token].second.size() == depth) ++token;
    node.end_token = token;
    while (token < end) {
      const int32_t first = token;
      const char byte = sorted[first].second[depth];
      while (token < end && sorted[token].second[depth] == byte) ++token;
      pending.push_back({first, token, depth + 1});
      bytes.push_back(byte);
    }
    node.end_child = static_cast<int32_t>(bytes.size());
    nodes.push_back(node);
  }
}

}  // namespace conclave::grammar
