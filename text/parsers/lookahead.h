// Matches markers at the start of a text whose end may not have arrived.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace conclave::text {

inline constexpr std::string_view kSpaces = " \t\r\n";

std::string_view TrimSpaces(std::string_view text);

// A marker that models are known to write in a second way too.
struct Spellings {
  std::string_view usual;
  std::string_view other;  // may be empty
};

// A match so far. Each step returns a longer one, and does nothing once a step has not matched.
// More text can change only a match that ran out, which makes a parser's decisions independent of
// how its text is split. No step looks far, so trying again from the start costs constant time.
class Lookahead {
 public:
  static constexpr size_t kMaxSpaces = 32;
  static constexpr size_t kMaxWordBytes = 256;

  explicit Lookahead(std::string_view text) : text_(text) {}

  // Models are careless with white space. Any amount matches where the marker has some, and before
  // the punctuation inside it.
  Lookahead Then(std::string_view marker) const;
  // The same, but an empty marker stands for one that the dialect lacks, and never matches.
  Lookahead ThenIfAny(std::string_view marker) const;
  Lookahead Then(const Spellings& marker) const {
    return Then(marker.usual).Or(ThenIfAny(marker.other));
  }
  Lookahead ThenIfAny(const Spellings& marker) const {
    return marker.usual.empty() ? Refused() : Then(marker);
  }
  Lookahead ThenSpaces() const;
  // Sets `word` to the bytes before the next of `stops`, if there are at most `limit`.
  Lookahead ThenWord(std::string_view stops, std::string_view& word,
                     size_t limit = kMaxWordBytes) const;
  // With no allowance for white space.
  Lookahead ThenExactly(std::string_view marker) const;
  // The one that got further. Neither alternative may be a prefix of the other.
  Lookahead Or(const Lookahead& other) const { return other.verdict_ > verdict_ ? other : *this; }
  Lookahead Refused() const { return With(Verdict::kNo); }

  bool matched() const { return verdict_ == Verdict::kYes; }
  bool ran_out() const { return verdict_ == Verdict::kRanOut; }
  // What follows a match.
  std::string_view rest() const { return text_; }

 private:
  enum class Verdict : uint8_t { kNo, kRanOut, kYes };

  Lookahead With(Verdict verdict) const;
  Lookahead SkipTo(size_t found, size_t limit) const;

  std::string_view text_;
  Verdict verdict_ = Verdict::kYes;
};

}  // namespace conclave::text
