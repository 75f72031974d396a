#include "worker/speculation/ngram.h"

#include <algorithm>

namespace conclave::worker {

std::vector<int32_t> LookUpNgram(std::span<const int32_t> earlier, std::span<const int32_t> latest,
                                 NgramLengths lengths, int count) {
  const auto split = static_cast<int>(earlier.size());
  const int size = split + static_cast<int>(latest.size());
  const auto token = [&](int at) { return at < split ? earlier[at] : latest[at - split]; };

  int best_length = lengths.shortest - 1;
  int best_end = 0;
  for (int end = size - 1; end > best_length && best_length < lengths.longest; --end) {
    const int most = std::min(end, lengths.longest);
    int length = 0;
    while (length < most && token(end - 1 - length) == token(size - 1 - length)) ++length;
    if (length > best_length) {
      best_length = length;
      best_end = end;
    }
  }
  std::vector<int32_t> drafts(best_end > 0 ? count : 0);
  for (int index = 0; index < std::ssize(drafts); ++index) {
    drafts[index] = token(best_end + index % (size - best_end));
  }
  return drafts;
}

}  // namespace conclave::worker
