// The harness runs correct kernels correctly, and exposes each kind of mistake.

#include <algorithm>
#include <numeric>

#include "kernels/cuda/runtime/launch.h"
#include "kernels/cuda/runtime/ptx.h"
#include "tests/cuda_host/intrinsics.h"
#include "tests/cuda_host/tests/fixture.h"

namespace conclave::kernels::cuda_host {
namespace {

using cuda::CopyAsync16;
using cuda::SharedMemory;
using Numbers = std::vector<int>;

constexpr int kPoison = -1;

class KernelTest : public HarnessTest {
 protected:
  // Runs `kernel` on a copy of `numbers`, and returns what becomes of it.
  Numbers Run(cuda::LaunchShape shape, Numbers numbers, void (*kernel)(int*)) {
    int* data = Upload(numbers);
    cuda::Launch(kernel, shape, stream(), data);
    return Download(data, numbers.size());
  }
  void Run(cuda::LaunchShape shape, void (*kernel)(int*)) { Run(shape, Numbers(8), kernel); }
};

Numbers Tabulate(int count, const std::function<int(int)>& value) {
  Numbers numbers;
  for (int i = 0; i < count; ++i) numbers.push_back(value(i));
  return numbers;
}

TEST_F(KernelTest, RunsEveryThreadOnce) {
  const Numbers visits = Run({{2, 3, 2}, {5, 3, 3}}, Numbers(540), [](int* out) {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    ++out[((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x +
          threadIdx.x];
  });
  EXPECT_EQ(visits, Numbers(540, 1));
  EXPECT_EQ(Run({0, 32}, {7}, [](int* out) { *out = 0; }), Numbers{7});
}

TEST_F(KernelTest, PassesArgumentsIntact) {
  struct Padded {
    int64_t wide;
    bool narrow;
  };
  struct Job {
    Padded items[8];
    int* out;
    bool flag;
  } job{.out = Allocate<int>(8), .flag = true};
  for (int i = 0; i < 8; ++i) job.items[i] = {i, true};
  const auto sum = [](Job own) {
    const Padded item = own.items[threadIdx.x];
    own.out[threadIdx.x] = item.wide + item.narrow + own.flag;
  };
  cuda::Launch(+sum, {1, 8}, stream(), job);
  EXPECT_EQ(Download(job.out, 8), Tabulate(8, [](int i) { return i + 2; }));
}

TEST_F(KernelTest, ShufflesBlocksWarpsAndLanes) {
  const auto take_turns = [](int* out) {
    out[blockIdx.x * blockDim.x + threadIdx.x + 1] = atomicAdd(out, 1);
  };
  const Numbers blocks = Run({32, 1}, Numbers(33), take_turns);
  EXPECT_FALSE(std::is_sorted(blocks.begin() + 1, blocks.end()));
  const Numbers threads = Run({1, 1024}, Numbers(1025), take_turns);
  EXPECT_FALSE(std::is_sorted(threads.begin() + 1, threads.begin() + 33));
  EXPECT_FALSE(std::ranges::is_sorted(Tabulate(32, [&](int i) { return threads[1 + 32 * i]; })));
}

template <bool kWithBarrier>
void Reverse(int* out) {
  SharedMemory<int>()[threadIdx.x] = threadIdx.x;
  if (kWithBarrier) __syncthreads();
  out[threadIdx.x] = SharedMemory<int>()[blockDim.x - 1 - threadIdx.x];
}

TEST_F(KernelTest, AMissingBarrierReadsPoison) {
  EXPECT_EQ(Run({1, 100, 400}, Numbers(100), Reverse<true>),
            Tabulate(100, [](int i) { return 99 - i; }));
  EXPECT_EQ(std::ranges::count(Run({1, 100, 400}, Numbers(100), Reverse<false>), kPoison), 50);
}

TEST_F(KernelTest, ShufflesStayInTheirSegments) {
  const Numbers lanes = Tabulate(32, [](int i) { return i; });
#define SHUFFLED(shuffle, ...) \
  Run({1, 32}, lanes,          \
      [](int* out) { out[threadIdx.x] = shuffle(kAllLanes, out[threadIdx.x], __VA_ARGS__); })
  EXPECT_EQ(SHUFFLED(__shfl_sync, 11, 8), Tabulate(32, [](int i) { return i / 8 * 8 + 3; }));
  EXPECT_EQ(SHUFFLED(__shfl_up_sync, 3, 16),
            Tabulate(32, [](int i) { return i % 16 < 3 ? i : i - 3; }));
  EXPECT_EQ(SHUFFLED(__shfl_down_sync, 5), Tabulate(32, [](int i) { return i < 27 ? i + 5 : i; }));
  EXPECT_EQ(SHUFFLED(__shfl_xor_sync, 6), Tabulate(32, [](int i) { return i ^ 6; }));
  EXPECT_VIOLATION(SHUFFLED(__shfl_sync, 0, 12), "width is a power of two");
#undef SHUFFLED
}

TEST_F(KernelTest, BallotsArePerWarp) {
  const auto vote = [](int* out) {
    out[threadIdx.x / 32] = __ballot_sync(kAllLanes, threadIdx.x == 4 || threadIdx.x >= 33);
  };
  EXPECT_EQ(Run({1, 36}, Numbers(2), vote), (Numbers{0b10000, 0b1110}));
}

TEST_F(KernelTest, CopiesLandAtTheirWait) {
  const auto copy = [](int* data) {
    int* shared = SharedMemory<int>();
    shared[0] = 5;
    CopyAsync16(shared, data);
    cuda::CommitCopies();
    CopyAsync16(shared + 4, nullptr, /*valid=*/false);
    cuda::CommitCopies();
    CopyAsync16(shared + 8, data);
    data[4] = shared[0];
    cuda::WaitForCopies<1>();
    data[5] = shared[0];
    data[6] = shared[4];
    cuda::WaitForCopies<0>();
    data[7] = shared[4];
    data[8] = shared[8];  // Never committed.
  };
  EXPECT_EQ(Run({1, 1, 48}, Numbers(9, 7), copy),
            (Numbers{7, 7, 7, 7, kPoison, 7, kPoison, 0, kPoison}));
}

TEST_F(KernelTest, ReportsDivergence) {
  const auto warp_returns = [](int*) {
    if (threadIdx.x < 32) __syncthreads();
  };
  EXPECT_VIOLATION(Run({1, 64}, warp_returns), "every thread of a block.*has returned");
  const auto two_barriers = [](int*) {
    if (threadIdx.x < 32) __syncthreads();
    if (threadIdx.x >= 32) __syncthreads();
  };
  EXPECT_VIOLATION(Run({1, 64}, two_barriers), "same barrier.*kernel_test.cc.*kernel_test.cc");
  const auto lane_skips = [](int*) {
    if (threadIdx.x != 7) __shfl_sync(kAllLanes, 1, 0);
  };
  EXPECT_VIOLATION(Run({1, 32}, lane_skips), "every lane of a warp");
  EXPECT_VIOLATION(Run({1, 32}, [](int*) { __syncwarp(0xffff); }), "must name all lanes");
  const auto multiply = [](int*) {
    float sums[4] = {};
    cuda::MmaBfloat16(sums, {}, {});
  };
  EXPECT_VIOLATION(Run({1, 16}, multiply), "need a whole warp");
}

TEST_F(KernelTest, ReportsAccessesOutOfBounds) {
  EXPECT_DEATH(Run({1, 9}, [](int* out) { out[threadIdx.x] = 0; }), "AddressSanitizer");
  EXPECT_DEATH(Run({1, 1}, [](int* out) { out[-1] = 0; }), "AddressSanitizer");
  EXPECT_DEATH(Run({1, 1, 12}, [](int*) { SharedMemory<int>()[3] = 0; }), "AddressSanitizer");
  EXPECT_VIOLATION(Run({1, 1, 24}, [](int* in) { CopyAsync16(SharedMemory<int>() + 4, in); }),
                   "inside shared memory");
}

TEST_F(KernelTest, ReportsMisalignedAccesses) {
  EXPECT_DEATH(Run({1, 1}, [](int* out) { *reinterpret_cast<int4*>(out + 2) = int4{}; }),
               "misaligned address");
  EXPECT_DEATH(Run({1, 1, 16}, [](int* in) { CopyAsync16(SharedMemory<int>(), in + 2); }),
               "misaligned address");
  const auto load = [](int*) {
    uint32_t out[4];
    cuda::LoadMatrices(out, SharedMemory<int>() + 2);
  };
  EXPECT_VIOLATION(Run({1, 32, 64}, load), "aligned to 16 bytes");
}

TEST_F(KernelTest, ReportsLaunchesBeyondTheLimits) {
  const auto nothing = [](int*) {};
  Run({1, 1024, 163 << 10}, nothing);
  EXPECT_VIOLATION(Run({1, {32, 33}}, nothing), "1 to 1024 threads");
  EXPECT_VIOLATION(Run({{1, 65536}, 1}, nothing), "a grid has");
  EXPECT_VIOLATION(Run({1, 1, 164 << 10}, nothing), "bytes of shared memory");
}

TEST_F(KernelTest, ReportsPointersToHostMemory) {
  EXPECT_VIOLATION(Run({1, 1}, [](int* out) { *out = __ldg(&kPoison); }), "only global memory");
#if __has_builtin(__builtin_clear_padding)
  struct Job {
    int count;
    const int* numbers;
  };
  const auto launch = [&](const int* numbers) {
    cuda::Launch(+[](Job) {}, {1, 1}, stream(), {1, numbers});
  };
  const Numbers on_heap(4);
  const int on_stack = 0;
  EXPECT_VIOLATION(launch(&on_heap[1]), "pageable host memory");
  EXPECT_VIOLATION(launch(&on_stack), "pageable host memory");
#endif
}

}  // namespace
}  // namespace conclave::kernels::cuda_host
