#include "text/stop_filter.h"

#include <algorithm>

#include "base/status.h"
#include "base/unicode.h"

namespace conclave::text {
namespace {

uint32_t Extend(const std::string& stop, const std::vector<uint32_t>& fallback, uint32_t matched,
                char byte) {
  while (matched > 0 && stop[matched] != byte) matched = fallback[matched];
  return stop[matched] == byte ? matched + 1 : 0;
}

}  // namespace

StopStrings::StopStrings(std::vector<std::string> strings) {
  // One that is not UTF-8 could only match by splitting a character.
  std::erase_if(strings, [](const std::string& stop) { return stop.empty() || !IsUtf8(stop); });
  // Of two that end together, the longer starts first, so it is the one to cut at.
  std::ranges::sort(strings, std::ranges::greater(), &std::string::size);
  std::vector<std::vector<uint32_t>> fallbacks;
  for (const std::string& stop : strings) {
    std::vector<uint32_t>& fallback = fallbacks.emplace_back(stop.size() + 1);
    for (size_t length = 2; length <= stop.size(); ++length) {
      fallback[length] = Extend(stop, fallback, fallback[length - 1], stop[length - 1]);
    }
  }
  strings_ = std::move(strings);
  fallbacks_ = std::move(fallbacks);
}

size_t StopStrings::shared_bytes() const {
  size_t bytes = 0;
  for (const std::string& stop : strings_) bytes += (1 + sizeof(uint32_t)) * (stop.size() + 1);
  return bytes;
}

size_t StopStrings::bytes_of_a_filter() const {
  return strings_.size() == 0 ? 0 : strings_.size() * sizeof(uint32_t) + 2 * strings_[0].size();
}

StopFilter::StopFilter(Options options)
    : options_(std::move(options)), matched_(options_.stop_strings.strings_.size()) {}

std::string StopFilter::Push(std::string_view text, bool may_stop) {
  CONCLAVE_CHECK(!stop_string_);
  for (const char byte : text) {
    possible_stop_ += byte;
    for (size_t index = 0; index < matched_.size(); ++index) {
      const std::string& stop = options_.stop_strings.strings_[index];
      const std::vector<uint32_t>& fallback = options_.stop_strings.fallbacks_[index];
      matched_[index] = Extend(stop, fallback, matched_[index], byte);
      if (matched_[index] < stop.size()) continue;
      matched_[index] = fallback.back();
      if (!may_stop) continue;
      stop_string_ = stop;
      if (!options_.include_stop_string) possible_stop_.erase(possible_stop_.size() - stop.size());
      return std::exchange(possible_stop_, {});
    }
  }
  const size_t held = matched_.empty() ? 0 : std::ranges::max(matched_);
  std::string released = possible_stop_.substr(0, possible_stop_.size() - held);
  possible_stop_.erase(0, released.size());
  return released;
}

}  // namespace conclave::text
