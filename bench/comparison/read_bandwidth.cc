// Prints the most bytes a second that THREADS threads can read from memory. bench/compare compiles
// it for the processor at hand.
//
// One core seldom fills its queue of misses from a single stream, so each thread reads several at
// once, with and without prefetching. The fastest pass of all is the answer.

#include <sys/mman.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr size_t kBytes = size_t{2} << 30;
constexpr size_t kHugePageBytes = size_t{2} << 20;
constexpr size_t kLineBytes = 64;
constexpr int kPasses = 2;

// The widest register. A wider vector would be split up, and summed through the stack.
using Vector = uint64_t __attribute__((vector_size(__BIGGEST_ALIGNMENT__)));
struct Line {
  Vector parts[kLineBytes / sizeof(Vector)];
};

// Its stores keep the reads from being optimised away.
thread_local volatile uint64_t sink;

template <size_t kStreams, size_t kLinesAhead>
void Read(std::span<Line> lines) {
  // Odd, or the streams would contend for the same cache sets.
  const size_t length = (lines.size() / kStreams - 1) | 1;
  Vector sum = {};
  for (size_t line = 0; line < length; ++line) {
    for (size_t stream = 0; stream < kStreams; ++stream) {
      const Line* place = lines.data() + stream * length + line;
      if (kLinesAhead > 0) __builtin_prefetch(place + kLinesAhead);
      for (const Vector& part : place->parts) sum ^= part;
    }
  }
  for (size_t lane = 0; lane < sizeof(Vector) / sizeof(uint64_t); ++lane) sink = sum[lane];
}

void Fill(std::span<Line> lines) { std::memset(lines.data(), 1, lines.size_bytes()); }

double BytesPerSecond(void (*pass)(std::span<Line>), std::span<Line> lines, size_t threads) {
  const size_t share = lines.size() / threads;
  const auto start = std::chrono::steady_clock::now();
  {
    std::vector<std::jthread> readers;
    for (size_t thread = 0; thread < threads; ++thread) {
      readers.emplace_back(pass, lines.subspan(thread * share, share));
    }
  }
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  return static_cast<double>(lines.size_bytes()) / elapsed.count();
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: read_bandwidth THREADS\n", stderr);
    return 2;
  }
  // The page after the lines is where the last prefetches point.
  void* memory = std::aligned_alloc(kHugePageBytes, kBytes + kHugePageBytes);
  if (memory == nullptr) {
    std::perror("read_bandwidth");
    return 1;
  }
  madvise(memory, kBytes, MADV_HUGEPAGE);
  const std::span lines(static_cast<Line*>(memory), kBytes / kLineBytes);
  BytesPerSecond(Fill, lines, threads);

  double best = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    for (const auto read : {Read<1, 0>, Read<2, 0>, Read<4, 0>, Read<8, 0>, Read<16, 0>,
                            Read<1, 64>, Read<2, 32>, Read<4, 16>, Read<8, 8>, Read<16, 4>}) {
      best = std::max(best, BytesPerSecond(read, lines, threads));
    }
  }
  std::printf("%.0f\n", best);
  std::free(memory);
}
