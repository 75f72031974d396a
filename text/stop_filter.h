// Ends a text at its first stop string, as it arrives.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace conclave {

// It holds back only what could still become a stop string. If the pieces that it is given are
// whole characters, so are those that it returns.
class StopFilter {
 public:
  struct Options {
    std::vector<std::string> stop_strings;  // none is empty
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
  // Follows one stop string through the text in amortised constant time a byte
  // (Knuth-Morris-Pratt).
  class Matcher {
   public:
    explicit Matcher(std::string stop_string);

    // True when `byte` completes the stop string.
    bool Advance(char byte);
    const std::string& stop_string() const { return stop_string_; }
    // How many of the last bytes could be the start of the stop string.
    size_t matched() const { return matched_; }

   private:
    size_t Extend(size_t matched, char byte) const;

    std::string stop_string_;
    std::vector<size_t> fallback_;  // by prefix length: the longest shorter prefix that ends it
    size_t matched_ = 0;
  };

  bool include_stop_string_;
  std::vector<Matcher> matchers_;  // longest first
  std::string possible_stop_;
  std::optional<std::string> stop_string_;
};

}  // namespace conclave
