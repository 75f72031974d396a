#include "text/stop_filter.h"

#include <algorithm>

#include "base/status.h"
#include "text/unicode.h"

namespace conclave {

StopFilter::Matcher::Matcher(std::string stop_string)
    : stop_string_(std::move(stop_string)), fallback_(stop_string_.size() + 1) {
  for (size_t length = 2; length <= stop_string_.size(); ++length) {
    fallback_[length] = Extend(fallback_[length - 1], stop_string_[length - 1]);
  }
}

size_t StopFilter::Matcher::Extend(size_t matched, char byte) const {
  while (matched > 0 && stop_string_[matched] != byte) matched = fallback_[matched];
  return stop_string_[matched] == byte ? matched + 1 : 0;
}

bool StopFilter::Matcher::Advance(char byte) {
  matched_ = Extend(matched_, byte);
  if (matched_ < stop_string_.size()) return false;
  matched_ = fallback_[matched_];
  return true;
}

StopFilter::StopFilter(Options options) : include_stop_string_(options.include_stop_string) {
  // Of two that end together, the longer starts first, so it is the one to cut at.
  std::ranges::sort(options.stop_strings, std::ranges::greater(), &std::string::size);
  for (std::string& stop_string : options.stop_strings) {
    // One that is not UTF-8 could only match by splitting a character.
    if (!stop_string.empty() && IsUtf8(stop_string)) matchers_.emplace_back(std::move(stop_string));
  }
}

std::string StopFilter::Push(std::string_view text, bool may_stop) {
  CONCLAVE_CHECK(!stop_string_);
  for (const char byte : text) {
    possible_stop_ += byte;
    for (Matcher& matcher : matchers_) {
      if (!matcher.Advance(byte) || !may_stop) continue;
      stop_string_ = matcher.stop_string();
      if (!include_stop_string_) possible_stop_.erase(possible_stop_.size() - stop_string_->size());
      return std::exchange(possible_stop_, {});
    }
  }
  size_t held = 0;
  for (const Matcher& matcher : matchers_) held = std::max(held, matcher.matched());
  std::string released = possible_stop_.substr(0, possible_stop_.size() - held);
  possible_stop_.erase(0, released.size());
  return released;
}

}  // namespace conclave
