#include "kernels/cpu/multiply/stream_fetch.h"

#include <map>

#include <gtest/gtest.h>

namespace conclave::kernels::cpu {
namespace {

// A line that was left out would change no result, and only slow decoding down.
TEST(FetchOrder, FetchesEachLineOnceAndNeverLate) {
  constexpr int kLines = FetchOrder::kLines;
  const FetchOrder order = FetchOrder::AcrossPages();
  std::map<int, int> fetches;
  int last_page = -1;
  for (int line = 0; line < 5 * kLines; ++line) {
    const int fetched = line + order.offsets[line % kLines] / kLineBytes;
    EXPECT_LT(fetched, line + 2 * kLines);
    EXPECT_NE(fetched / FetchOrder::kPageLines, last_page);
    last_page = fetched / FetchOrder::kPageLines;
    ++fetches[fetched];
  }
  for (int line = kLines; line < 5 * kLines; ++line) EXPECT_EQ(fetches[line], 1) << line;
}

}  // namespace
}  // namespace conclave::kernels::cpu
