#pragma once

#include <algorithm>
#include <string_view>

namespace conclave {

// Whether `item` is in a list such as "U8, I8".
inline bool IsListed(std::string_view item, std::string_view list) {
  for (size_t start = 0; start < list.size();) {
    const size_t end = std::min(list.find(", ", start), list.size());
    if (list.substr(start, end - start) == item) return true;
    start = end + 2;
  }
  return false;
}

}  // namespace conclave
