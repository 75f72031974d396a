#pragma once

#include <cstddef>
#include <list>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace conclave::grammar {

// A cache that forgets the least recently used values to stay within a size. Not thread-safe.
template <typename Value>
class RecentValues {
 public:
  explicit RecentValues(size_t max_bytes) : max_bytes_(max_bytes) {}

  std::optional<Value> Find(std::string_view key) {
    const auto found = places_.find(key);
    if (found == places_.end()) return std::nullopt;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->value;
  }

  // Does nothing if the key has a value.
  void Add(std::string key, Value value, size_t value_bytes) {
    if (places_.contains(key)) return;
    const size_t bytes = key.size() + value_bytes;
    entries_.push_front({std::move(key), std::move(value), bytes});
    places_[entries_.front().key] = entries_.begin();
    for (bytes_ += bytes; bytes_ > max_bytes_; entries_.pop_back()) {
      bytes_ -= entries_.back().bytes;
      places_.erase(entries_.back().key);
    }
  }

 private:
  struct Entry {
    std::string key;
    Value value;
    size_t bytes;
  };

  const size_t max_bytes_;
  size_t bytes_ = 0;
  std::list<Entry> entries_;  // the latest first
  std::unordered_map<std::string_view, typename std::list<Entry>::iterator> places_;
};

}  // namespace conclave::grammar
