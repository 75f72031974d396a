#include "text/detokenizer.h"

#include <algorithm>
#include <string>
#include <vector>

#include <gtest/gtest.h>
#include <rapidcheck/gtest.h>

#include "tests/text/listed_tokens.h"
#include "text/stop_filter.h"

namespace conclave::text {
namespace {

using Pieces = std::vector<std::string>;

// What each token releases, and lastly what the end of the text does.
Pieces Stream(const Pieces& tokens, const Detokenizer::Options& options,
              const StopFilter::Options& stops = {}) {
  const ListedTokens tokenizer(tokens);
  Detokenizer detokenizer(tokenizer, options);
  StopFilter filter(stops);
  Pieces pieces;
  for (int32_t token = 0; token < tokenizer.size() && !filter.stop_string(); ++token) {
    pieces.push_back(filter.Push(detokenizer.Push(token)));
  }
  pieces.push_back(filter.stop_string() ? "" : filter.Push(detokenizer.Flush()));
  pieces.back() += filter.Flush();
  return pieces;
}

// The expected values are those of Python's bytes.decode(errors="replace").
TEST(ToValidUtf8Test, ReplacesEachMaximalIllFormedPart) {
  EXPECT_EQ(ToValidUtf8("aé中😀\U0010FFFF"), "aé中😀\U0010FFFF");
  EXPECT_EQ(ToValidUtf8("\xF0\x9F\x98 \xE4\xB8"), "� �");
  EXPECT_EQ(ToValidUtf8("\x80 \xC0\xAF \xE0\x80\x80 \xED\xA0\x80"), "� �� ��� ���");
  EXPECT_EQ(ToValidUtf8("\xF0\x8F\x80 \xF4\x90\x80 \xF5\x80"), "��� ��� ��");
}

TEST(DetokenizerTest, HoldsBackOnlyWhatIsUndecided) {
  EXPECT_EQ(Stream({"<s>", "a\xE4", "\xB8", "\xAD\xE0", "\x80", "\xC3"}, {}),
            (Pieces{"", "a", "", "中", "��", "", "�"}));
  EXPECT_EQ(Stream({"<s>", "xa", "a", "a", "c", "aa"}, {}, {.stop_strings = {"aab"}}),
            (Pieces{"", "x", "", "a", "aac", "", "aa"}));
}

TEST(DetokenizerTest, DropsTheLeadingSpaceOnlyAtTheStartOfAText) {
  const Pieces tokens = {"<s>", " a", " b"};
  EXPECT_EQ(Stream(tokens, {}), (Pieces{"", " a", " b", ""}));
  EXPECT_EQ(Stream(tokens, {.starts_text = true}), (Pieces{"", "a", " b", ""}));
  EXPECT_EQ(Stream(tokens, {.skip_special_tokens = false, .starts_text = true}),
            (Pieces{"<s>", " a", " b", ""}));
}

TEST(StopFilterTest, AStopStringIsTextWhileStoppingIsNotAllowed) {
  StopFilter filter({.stop_strings = {"aba"}});
  const std::string text = filter.Push("abab", /*may_stop=*/false);
  EXPECT_EQ(filter.stop_string(), std::nullopt);
  EXPECT_EQ(text + filter.Push("a"), "ab");
  EXPECT_EQ(filter.stop_string(), "aba");
}

// Up to `most` strings, each of one to three of `parts`.
Pieces PickStrings(const Pieces& parts, int most) {
  const auto pick = [](size_t end) {
    return *rc::gen::resize(100, rc::gen::inRange<size_t>(0, end));
  };
  Pieces strings(pick(most + 1));
  for (std::string& string : strings) {
    for (size_t count = 1 + pick(3); count > 0; --count) string += parts[pick(parts.size())];
  }
  return strings;
}

std::string CutAtFirstStop(const std::string& text, const StopFilter::Options& options) {
  for (size_t end = 1; end <= text.size(); ++end) {
    size_t longest = 0;
    for (const std::string& stop : options.stop_strings) {
      if (text.substr(0, end).ends_with(stop)) longest = std::max(longest, stop.size());
    }
    if (longest > 0) return text.substr(0, options.include_stop_string ? end : end - longest);
  }
  return text;
}

RC_GTEST_PROP(DetokenizerTest, AnyStreamGivesTheWholeTextResult, (bool include, bool skip)) {
  // One case in a few has a stop string that spans tokens, so each run tries many.
  for (int trial = 0; trial < 20; ++trial) {
    const Pieces tokens = PickStrings(
        {"a", "a", "b", "", "é", "\xC3", "\xA9", "\xF0\x9F", "\x98", "\x80", "\xED", "\xFF"}, 12);
    const StopFilter::Options options{PickStrings({"a", "b", "ab", "é", "�"}, 3), include};
    std::string bytes;
    for (size_t token = skip ? 1 : 0; token < tokens.size(); ++token) bytes += tokens[token];
    std::string joined;
    for (const std::string& piece : Stream(tokens, {.skip_special_tokens = skip}, options)) {
      RC_ASSERT(ToValidUtf8(piece) == piece);
      joined += piece;
    }
    RC_ASSERT(joined == CutAtFirstStop(ToValidUtf8(bytes), options));
  }
}

}  // namespace
}  // namespace conclave::text
