#include "text/parsers/lookahead.h"

namespace conclave::text {

std::string_view TrimSpaces(std::string_view text) {
  const size_t first = text.find_first_not_of(kSpaces);
  if (first == std::string_view::npos) return {};
  return text.substr(first, text.find_last_not_of(kSpaces) + 1 - first);
}

Lookahead Lookahead::With(Verdict verdict) const {
  Lookahead result = *this;
  result.verdict_ = verdict;
  return result;
}

// `found` is the result of a search through one byte more than `limit`.
Lookahead Lookahead::SkipTo(size_t found, size_t limit) const {
  if (found != std::string_view::npos) return Lookahead(text_.substr(found));
  return With(text_.size() > limit ? Verdict::kNo : Verdict::kRanOut);
}

Lookahead Lookahead::ThenSpaces() const {
  if (!matched()) return *this;
  return SkipTo(text_.substr(0, kMaxSpaces + 1).find_first_not_of(kSpaces), kMaxSpaces);
}

Lookahead Lookahead::ThenWord(std::string_view stops, std::string_view& word, size_t limit) const {
  if (!matched()) return *this;
  const size_t size = text_.substr(0, limit + 1).find_first_of(stops);
  word = text_.substr(0, size);
  return SkipTo(size, limit);
}

Lookahead Lookahead::Then(std::string_view marker) const {
  constexpr std::string_view kPunctuation = "\":,<";
  Lookahead match = *this;
  for (size_t index = 0; index < marker.size() && match.matched(); ++index) {
    const char expected = marker[index];
    const bool is_space = kSpaces.find(expected) != std::string_view::npos;
    if (is_space || (index > 0 && kPunctuation.find(expected) != std::string_view::npos)) {
      match = match.ThenSpaces();
    }
    if (is_space || !match.matched()) continue;
    if (match.text_.empty()) return With(Verdict::kRanOut);
    if (match.text_.front() != expected) return Refused();
    match.text_.remove_prefix(1);
  }
  return match;
}

Lookahead Lookahead::ThenExactly(std::string_view marker) const {
  if (!matched()) return *this;
  if (text_.starts_with(marker)) return Lookahead(text_.substr(marker.size()));
  return With(marker.starts_with(text_) ? Verdict::kRanOut : Verdict::kNo);
}

Lookahead Lookahead::ThenIfAny(std::string_view marker) const {
  return marker.empty() ? Refused() : Then(marker);
}

}  // namespace conclave::text
