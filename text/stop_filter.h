// Ends a text at its first stop string, as it arrives.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/shared_list.h"

namespace conclave::text {

// With the tables that follow them through a text in amortised constant time a byte
// (Knuth-Morris-Pratt). Copies share both.
class StopStrings {
 public:
  StopStrings() = default;
  StopStrings(std::vector<std::string> strings);
  StopStrings(std::initializer_list<std::string> strings) : StopStrings(std::vector(strings)) {}

  // The longest comes first. One that is empty, or is not UTF-8, is left out.
  const std::string* begin() const { return strings_.begin(); }
  const std::string* end() const { return strings_.end(); }

  size_t shared_bytes() const;
  // The most that each filter holds besides.
  size_t bytes_of_a_filter() const;

 private:
  friend class StopFilter;

  SharedList<std::string> strings_;
  // For each string, by prefix length: the longest shorter prefix that ends it.
  SharedList<std::vector<uint32_t>> fallbacks_;
};

// It holds back only what could still become a stop string. If the pieces that it is given are
// whole characters, so are those that it returns.
class StopFilter {
 public:
  struct Options {
    StopStrings stop_strings;
    bool include_stop_string = false;
  };

  explicit StopFilter(Options options);

  // Returns the text that is now final. With `may_stop` false, a stop string that `text` completes
  // is ordinary text. Must not be called once stop_string() is set.
  std::string Push(std::string_view text, bool may_stop = true);
  // Returns what was held back, at the text's end.
  std::string Flush() { return std::exchange(possible_stop_, {}); }

  // The stop string that ended the text, if one did. Of several, it is the first to be completed.
  const std::optional<std::string>& stop_string() const { return stop_string_; }

 private:
  Options options_;
  std::vector<uint32_t> matched_;  // for each string, how many of the last bytes could be its start
  std::string possible_stop_;
  std::optional<std::string> stop_string_;
};

}  // namespace conclave::text
