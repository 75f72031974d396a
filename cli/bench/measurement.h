#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace conclave::cli {

// What one request saw. Times are seconds since the run began.
struct Measurement {
  // An event of the stream that brought tokens.
  struct Chunk {
    double time = 0;
    int tokens = 1;
  };

  double due = 0;  // when it would have been sent with no limit on concurrency
  double sent = 0;
  double ended = 0;
  std::string error;  // one line; empty for a success, which has at least one chunk

  std::vector<Chunk> chunks;
  bool chunks_are_counted = false;  // if not, each is taken to hold one token
  bool has_usage = false;           // if not, the counts below are guesses
  int64_t input_tokens = 0;
  int64_t cached_tokens = 0;
  int64_t reusable_tokens = 0;  // in a conversation: the prompt of the turn before
  int64_t output_tokens = 0;
  int asked_tokens = 0;

  double TimeToFirstToken() const { return chunks.front().time - sent; }
  double Latency() const { return ended - sent; }

  // Tokens that came with the first took no time that the client can see, so they do not count.
  std::optional<double> TimePerOutputToken() const {
    const int64_t later_tokens = output_tokens - chunks.front().tokens;
    if (chunks.size() < 2 || later_tokens < 1) return std::nullopt;
    return (chunks.back().time - chunks.front().time) / static_cast<double>(later_tokens);
  }

  // One for each token after the first chunk. The tokens of a chunk share the wait for it.
  std::vector<double> InterTokenLatencies() const {
    std::vector<double> latencies;
    for (size_t i = 1; i < chunks.size(); ++i) {
      latencies.insert(latencies.end(), chunks[i].tokens,
                       (chunks[i].time - chunks[i - 1].time) / chunks[i].tokens);
    }
    return latencies;
  }
};

}  // namespace conclave::cli
