#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <future>
#include <thread>
#include <utility>

#include "base/narrow_float.h"
#include "tests/cuda_host/nccl_traffic.h"
#include "tests/cuda_host/tests/fixture.h"

namespace conclave::kernels::cuda_host {
namespace {

using Numbers = std::vector<int>;

// Longer than a socket's buffer.
constexpr int kRow = 100'000;

// One rank's non-blocking communicator, with a row to send to and receive from each rank.
struct Rank {
  Rank(const ncclUniqueId& id, int rank, int size, int device) : rank(rank), size(size) {
    cudaSetDevice(device);
    cudaStreamCreate(&stream);
    cudaMalloc(reinterpret_cast<void**>(&sent), 2 * size * kRow * sizeof(int));
    received = sent + size * kRow;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    EXPECT_EQ(ncclCommInitRankConfig(&communicator, size, id, rank, &config), ncclInProgress);
  }
  ~Rank() {
    ncclCommAbort(communicator);
    cudaStreamDestroy(stream);
    cudaFree(sent);
  }

  ncclResult_t State() const {
    ncclResult_t state = ncclSuccess;
    ncclCommGetAsyncError(communicator, &state);
    return state;
  }
  ncclResult_t Settle() const {
    while (State() == ncclInProgress) std::this_thread::yield();
    return State();
  }

  ncclResult_t StartAllToAll(size_t count = kRow, ncclDataType_t type = ncclInt32) const {
    ncclGroupStart();
    for (int peer = 0; peer < size; ++peer) {
      ncclSend(sent + peer * kRow, count, type, peer, communicator, stream);
      ncclRecv(received + peer * kRow, count, type, peer, communicator, stream);
    }
    return ncclGroupEnd();
  }
  void AllToAll(size_t count = kRow, ncclDataType_t type = ncclInt32) const {
    if (StartAllToAll(count, type) == ncclInProgress) Settle();
  }

  void Gather(size_t count) const {
    ncclAllGather(sent, received, count, ncclInt32, communicator, stream);
    Settle();
  }
  void Sum(size_t count, ncclDataType_t type) const {
    ncclReduceScatter(sent, received, count, type, ncclSum, communicator, stream);
    Settle();
  }

  // Runs `collective` on these values, and returns the first `count` that it gives.
  template <typename Value>
  std::vector<Value> Result(const std::vector<Value>& values, size_t count,
                            const std::function<void()>& collective) const {
    cudaMemcpyAsync(sent, values.data(), values.size() * sizeof(Value), cudaMemcpyDefault, stream);
    collective();
    std::vector<Value> result(count);
    cudaMemcpyAsync(result.data(), received, count * sizeof(Value), cudaMemcpyDefault, stream);
    return result;
  }

  // Whether `exchange` brings every rank's row for this one.
  bool Delivers(int round, const std::function<void()>& exchange) const {
    const auto value = [&](int from, int to, int i) {
      return ((i * 4 + round) * 4 + from) * 4 + to;
    };
    Numbers rows(size * kRow);
    Numbers expected(size * kRow);
    for (int i = 0; i < size * kRow; ++i) {
      rows[i] = value(rank, i / kRow, i % kRow);
      expected[i] = value(i / kRow, rank, i % kRow);
    }
    cudaMemcpyAsync(sent, rows.data(), rows.size() * sizeof(int), cudaMemcpyDefault, stream);
    exchange();
    cudaMemcpyAsync(rows.data(), received, rows.size() * sizeof(int), cudaMemcpyDefault, stream);
    return rows == expected;
  }

  const int rank;
  const int size;
  ncclComm_t communicator = nullptr;
  cudaStream_t stream = nullptr;
  int* sent = nullptr;
  int* received = nullptr;
};

template <typename Value>
bool KeepsWaiting(const std::future<Value>& call) {
  return call.wait_for(std::chrono::milliseconds(200)) == std::future_status::timeout;
}

std::future<ncclResult_t> StartAbort(Rank& rank) {
  return std::async(std::launch::async, ncclCommAbort, std::exchange(rank.communicator, nullptr));
}

class NcclTest : public HarnessTest {
 protected:
  NcclTest() { ncclGetUniqueId(&id); }

  // Runs `body` on a thread for each rank, once all are connected.
  void OnRanks(int size, const std::function<void(Rank&)>& body) const {
    std::vector<std::jthread> threads;
    for (int index = 0; index < size; ++index) {
      threads.emplace_back([=, this] {
        Rank rank(id, index, size, /*device=*/index);
        ASSERT_EQ(rank.Settle(), ncclSuccess);
        body(rank);
        cudaStreamSynchronize(rank.stream);
      });
    }
  }

  ncclUniqueId id;
};

TEST_F(NcclTest, ThreadsExchangeEagerlyAndInGraphs) {
  OnRanks(3, [](Rank& rank) {
    EXPECT_TRUE(rank.Delivers(0, [&] { rank.AllToAll(); }));
    cudaGraphExec_t graph = Capture(rank.stream, [&] { rank.AllToAll(); });
    for (const int round : {1, 2}) {
      EXPECT_TRUE(rank.Delivers(round, [&] { cudaGraphLaunch(graph, rank.stream); }));
    }
    cudaGraphExecDestroy(graph);
  });
}

TEST_F(NcclTest, ARingGathersAndCrossesEveryLinkWithAllPartsButOne) {
  setenv("CONCLAVE_CUDA_HOST_APART", "2", 1);
  TakeNcclTraffic();
  OnRanks(3, [](Rank& rank) {
    EXPECT_EQ(rank.Result(Numbers{rank.rank, -rank.rank}, 6, [&] { rank.Gather(2); }),
              (Numbers{0, 0, 1, -1, 2, -2}));
  });
  unsetenv("CONCLAVE_CUDA_HOST_APART");
  const NcclTraffic traffic = TakeNcclTraffic();
  EXPECT_EQ(traffic.bytes, 3 * 2 * 8);
  EXPECT_EQ(traffic.network_bytes, 2 * 2 * 8);
}

// 256 + 1 is a tie that rounds back to 256, so only the sum that meets 256 last keeps its ones.
TEST_F(NcclTest, ARingRoundsEachAddition) {
  OnRanks(3, [](Rank& rank) {
    const std::vector<uint16_t> terms(3, FloatToBfloat16(rank.rank == 0 ? 256 : 1));
    const uint16_t sum = rank.Result(terms, 1, [&] { rank.Sum(1, ncclBfloat16); }).front();
    EXPECT_EQ(Bfloat16ToFloat(sum), rank.rank == 0 ? 258 : 256);
  });
}

TEST_F(NcclTest, ReportsMisusedCollectives) {
  EXPECT_VIOLATION(OnRanks(2, [](Rank& rank) { rank.Gather(1 + rank.rank); }), "must match");
  EXPECT_VIOLATION(
      OnRanks(2, [](Rank& rank) { rank.rank == 0 ? rank.Gather(1) : rank.Sum(1, ncclInt32); }),
      "must match");
  const auto askew = [](Rank& rank) {
    ncclAllGather(rank.sent + 1, rank.sent, 2, ncclInt32, rank.communicator, rank.stream);
  };
  EXPECT_VIOLATION(OnRanks(1, askew), "may overlap only");
  const auto captures_another_size = [](Rank& rank) {
    rank.Gather(1);
    Capture(rank.stream, [&] { rank.Gather(2); });
  };
  EXPECT_VIOLATION(OnRanks(2, captures_another_size), "connect on first use");
}

TEST_F(NcclTest, ProcessesShareACardAndADeadOneBlocksTheStreamUntilAbort) {
  // The child uses only its own stream, but this one's thread must not hold a lock at the fork.
  cudaStreamSynchronize(stream());
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  setenv("NCCL_HOSTID", child == 0 ? "child" : "parent", 1);
  if (child == 0) alarm(60);
  Rank rank(id, child == 0 ? 1 : 0, 2, /*device=*/0);
  unsetenv("NCCL_HOSTID");
  const bool delivered = rank.Settle() == ncclSuccess && rank.Delivers(0, [&] { rank.AllToAll(); });
  if (child == 0) _exit(delivered ? 0 : 1);
  EXPECT_TRUE(delivered);
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);

  rank.AllToAll();
  for (int i = 0; i < 50; ++i) EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
  ncclCommAbort(std::exchange(rank.communicator, nullptr));
  EXPECT_EQ(cudaStreamSynchronize(rank.stream), cudaSuccess);
}

TEST_F(NcclTest, AnAbortWaitsForItsGraphs) {
  OnRanks(1, [](Rank& rank) {
    cudaGraphExec_t graph = Capture(rank.stream, [&] { rank.AllToAll(); });
    std::future<ncclResult_t> abort = StartAbort(rank);
    EXPECT_TRUE(KeepsWaiting(abort));
    cudaGraphExecDestroy(graph);
    EXPECT_EQ(abort.get(), ncclSuccess);
  });
}

TEST_F(NcclTest, AGraphThatIsDestroyedInFlightHoldsTheAbortForEver) {
  const auto destroy_in_flight = [](Rank& rank) {
    cudaGraphExec_t graph = Capture(rank.stream, [&] { rank.AllToAll(); });
    cudaGraphLaunch(graph, rank.stream);
    cudaGraphExecDestroy(graph);
    cudaStreamSynchronize(rank.stream);
    const std::future<ncclResult_t> abort = StartAbort(rank);
    _exit(KeepsWaiting(abort) ? 0 : 1);
  };
  EXPECT_EXIT(OnRanks(1, destroy_in_flight), testing::ExitedWithCode(0), "");
}

TEST_F(NcclTest, ACaptureAndAnAbortWaitForAFrozenPeerOnTheSameMachine) {
  cudaStreamSynchronize(stream());
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  if (child == 0) alarm(60);
  Rank rank(id, child == 0 ? 1 : 0, 2, /*device=*/child == 0 ? 1 : 0);
  const bool delivered = rank.Settle() == ncclSuccess && rank.Delivers(0, [&] { rank.AllToAll(); });
  if (child == 0) _exit(raise(SIGSTOP));
  EXPECT_TRUE(delivered);
  waitpid(child, nullptr, WUNTRACED);

  setenv("NCCL_GRAPH_REGISTER", "0", 1);
  cudaGraphExecDestroy(Capture(rank.stream, [&] { rank.AllToAll(); }));
  unsetenv("NCCL_GRAPH_REGISTER");
  cudaGraphExecDestroy(Capture(rank.stream, [&] {
    rank.StartAllToAll();
    for (int i = 0; i < 50; ++i) {
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
      EXPECT_EQ(rank.State(), ncclInProgress);
    }
    std::future<ncclResult_t> abort = StartAbort(rank);
    EXPECT_TRUE(KeepsWaiting(abort));
    kill(child, SIGKILL);
    EXPECT_EQ(abort.get(), ncclSuccess);
  }));
  waitpid(child, nullptr, 0);
}

TEST_F(NcclTest, AMissingRankKeepsTheOthersConnecting) {
  const Rank rank(id, 1, 3, /*device=*/0);
  EXPECT_EQ(rank.State(), ncclInProgress);
  EXPECT_VIOLATION(rank.AllToAll(), "communicator must wait");
}

TEST_F(NcclTest, RefusesTwoRanksOnOneCard) {
  const Rank first(id, 0, 2, /*device=*/0);
  const Rank second(id, 1, 2, /*device=*/0);
  EXPECT_EQ(first.Settle(), ncclInvalidUsage);
  EXPECT_EQ(second.Settle(), ncclInvalidUsage);
  EXPECT_PRED_FORMAT2(testing::IsSubstring, "Duplicate GPU detected", ncclGetLastError(nullptr));
}

TEST_F(NcclTest, ReportsRanksThatDisagree) {
  EXPECT_VIOLATION(OnRanks(2, [](Rank& rank) { rank.AllToAll(1 + rank.rank); }), "must match");
  EXPECT_VIOLATION(
      OnRanks(2, [](Rank& rank) { rank.AllToAll(1, rank.rank == 0 ? ncclInt32 : ncclFloat32); }),
      "must match");
  const auto both_send_first = [](Rank& rank) {
    ncclSend(rank.sent, 1, ncclInt32, 1 - rank.rank, rank.communicator, rank.stream);
    rank.Settle();
    ncclRecv(rank.received, 1, ncclInt32, 1 - rank.rank, rank.communicator, rank.stream);
    rank.Settle();
  };
  EXPECT_VIOLATION(OnRanks(2, both_send_first), "and order.*receives nothing");
  const auto one_captures = [](Rank& rank) {
    rank.AllToAll();
    if (rank.rank == 0) return rank.AllToAll();
    cudaGraphLaunch(Capture(rank.stream, [&] { rank.AllToAll(); }), rank.stream);
  };
  EXPECT_VIOLATION(OnRanks(2, one_captures), "agree on whether an operation is captured");
}

TEST_F(NcclTest, ReportsCallsAtTheWrongTime) {
  EXPECT_VIOLATION(OnRanks(2, [](Rank& rank) { Capture(rank.stream, [&] { rank.AllToAll(); }); }),
                   "connect on first use");
  const auto overtake = [](Rank& rank) {
    rank.StartAllToAll();
    cudaMemsetAsync(rank.sent, 0, 1, rank.stream);
  };
  EXPECT_VIOLATION(OnRanks(1, overtake), "after ncclInProgress");
  EXPECT_VIOLATION(OnRanks(1, [](Rank& rank) { rank.StartAllToAll(), rank.StartAllToAll(); }),
                   "communicator must wait");
  EXPECT_VIOLATION(OnRanks(1, [](Rank& rank) { ncclCommAbort(rank.communicator); }),
                   "after it is aborted");
  EXPECT_VIOLATION(OnRanks(1, [](Rank& rank) { rank.AllToAll(kRow + 1); }), "an NCCL buffer");
}

}  // namespace
}  // namespace conclave::kernels::cuda_host
