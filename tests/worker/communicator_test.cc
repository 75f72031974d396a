#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <condition_variable>
#include <future>
#include <mutex>
#include <random>

#include <gloo/transport/address.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include "tests/worker/loopback_group.h"
#include "worker/link/inbox.h"

namespace conclave::worker {
namespace {

using std::chrono::milliseconds;
using std::chrono::seconds;

// Returns what `wait` does, having seen that it was blocked until `release` ran.
template <typename Wait>
auto BlockedUntil(const std::function<void()>& release, Wait wait) {
  auto result = std::async(std::launch::async, wait);
  EXPECT_EQ(result.wait_for(milliseconds(50)), std::future_status::timeout);
  release();
  return result.get();
}

// What the communicator assumes of Gloo itself. A wait that ran out of time would throw.
class UnboundBufferTest : public testing::Test {
 protected:
  UnboundBufferTest() {
    std::signal(SIGPIPE, SIG_IGN);
    std::array<std::vector<char>, 2> addresses;
    for (const int rank : {0, 1}) {
      meshes_[rank] = gloo::transport::tcp::CreateDevice("127.0.0.1")->createContext(rank, 2);
      meshes_[rank]->setTimeout(seconds(30));
      addresses[rank] = meshes_[rank]->createPair(1 - rank)->address().bytes();
      buffers_[rank] = meshes_[rank]->createUnboundBuffer(&values_[rank], sizeof(int));
    }
    const std::jthread other([&] { meshes_[1]->getPair(0)->connect(addresses[0]); });
    meshes_[0]->getPair(1)->connect(addresses[1]);
  }
  void TearDown() override {
    for (const int rank : {0, 1}) meshes_[rank]->getPair(1 - rank)->close();
  }

  gloo::transport::UnboundBuffer& buffer(int rank) { return *buffers_[rank]; }
  int value(int rank) const { return values_[rank]; }

 private:
  std::array<int, 2> values_ = {0, 42};
  std::array<std::shared_ptr<gloo::transport::Context>, 2> meshes_;
  std::array<std::unique_ptr<gloo::transport::UnboundBuffer>, 2> buffers_;
};

TEST_F(UnboundBufferTest, AbortEndsABlockedReceiveAndLeavesItPosted) {
  buffer(0).recv(1, 0);
  EXPECT_FALSE(
      BlockedUntil([&] { buffer(0).abortWaitRecv(); }, [&] { return buffer(0).waitRecv(); }));
  buffer(1).send(0, 0);
  EXPECT_TRUE(buffer(0).waitRecv());
  EXPECT_EQ(value(0), 42);
}

TEST_F(UnboundBufferTest, AbortEndsABlockedSend) {
  buffer(1).send(0, 0);
  EXPECT_FALSE(
      BlockedUntil([&] { buffer(1).abortWaitSend(); }, [&] { return buffer(1).waitSend(); }));
}

TEST_F(UnboundBufferTest, AnEarlyAbortEndsTheNextWaitAndNoOther) {
  buffer(0).abortWaitRecv();
  buffer(1).abortWaitSend();
  buffer(0).recv(1, 0);
  buffer(1).send(0, 0);
  EXPECT_FALSE(buffer(0).waitRecv());
  EXPECT_FALSE(buffer(1).waitSend());
  EXPECT_TRUE(buffer(0).waitRecv());
  EXPECT_TRUE(buffer(1).waitSend());
}

// Empty in a third of the directions, and in all of round 0. Some outgrow a socket's buffer.
std::string Letter(int round, int from, int to) {
  std::minstd_rand random(1 + round * 100 + from * 10 + to);
  random.discard(3);
  const size_t length = round == 0 || random() % 3 == 0 ? 0 : 1 + random() % (1U << round);
  return std::string(length, static_cast<char>('a' + random() % 26)) + (length > 0 ? "." : "");
}

void ExchangeLetters(Communicator& own, int round, size_t spare_room) {
  std::vector<std::string> sent(own.size());
  std::vector<std::string> received(own.size());
  std::vector<Transfer> transfers(own.size());
  const auto room = [&](int peer) {
    return std::string(Letter(round, peer, own.rank()).empty() ? 0 : spare_room, '?');
  };
  for (int peer = 0; peer < own.size(); ++peer) {
    sent[peer] = Letter(round, own.rank(), peer);
    received[peer] = std::string(Letter(round, peer, own.rank()).size(), '?') + room(peer);
    transfers[peer] = {std::as_bytes(std::span(sent[peer])),
                       std::as_writable_bytes(std::span(received[peer]))};
  }
  ASSERT_TRUE(IsOk(own.BeginAllToAll(transfers)));
  ASSERT_TRUE(IsOk(own.FinishAllToAll()));
  for (int peer = 0; peer < own.size(); ++peer) {
    if (peer == own.rank()) continue;
    EXPECT_TRUE(received[peer] == Letter(round, peer, own.rank()) + room(peer))
        << "round " << round << " from " << peer << " to " << own.rank();
  }
}

TEST(CommunicatorTest, CarriesUnevenAndEmptyMessagesIntoExactOrLargerReceives) {
  LoopbackGroup group(4);
  group.Connect();
  group.OnEveryRank([](Communicator& own) {
    for (const size_t spare_room : {0, 1000}) {
      for (int round = 0; round < 24; ++round) ExchangeLetters(own, round, spare_room);
    }
  });
}

// Each wait is made by rank 0 of two, whose peer does nothing.
absl::Status AwaitPeer(Communicator& own) { return own.Sleep().status(); }
absl::Status AwaitHeaders(Communicator& own) { return own.ExchangeHeaders({}).status(); }
template <bool kSends>
absl::Status AwaitTransfer(Communicator& own) {
  std::array<std::byte, 8> bytes{};
  RETURN_IF_ERROR(own.BeginAllToAll(
      std::array{Transfer{}, kSends ? Transfer{.send = bytes} : Transfer{.receive = bytes}}));
  return own.FinishAllToAll();
}

class WaitTest : public testing::TestWithParam<absl::Status (*)(Communicator&)> {};

INSTANTIATE_TEST_SUITE_P(EveryWait, WaitTest,
                         testing::Values(AwaitPeer, AwaitHeaders, AwaitTransfer<true>,
                                         AwaitTransfer<false>));

TEST_P(WaitTest, CancelEndsItAndEveryLaterOne) {
  LoopbackGroup group(2, std::chrono::hours(1));
  group.Connect();
  const auto wait = [&] { return GetParam()(group[0]); };
  EXPECT_TRUE(absl::IsCancelled(BlockedUntil([&] { group[0].Cancel(); }, wait)));
  EXPECT_TRUE(absl::IsCancelled(wait()));
}

TEST_P(WaitTest, ThePeersDeathEndsIt) {
  LoopbackGroup group(2, std::chrono::hours(1));
  group.Connect();
  EXPECT_TRUE(absl::IsUnavailable(
      BlockedUntil([&] { group.Kill(1); }, [&] { return GetParam()(group[0]); })));
}

TEST_P(WaitTest, TheDeadlineEndsAllButSleepHoweverOftenTheRankIsWoken) {
  LoopbackGroup group(2, seconds(1));
  group.Connect();
  auto result = std::async(std::launch::async, [&] { return GetParam()(group[0]); });
  if (GetParam() == AwaitPeer) {
    EXPECT_EQ(result.wait_for(milliseconds(1200)), std::future_status::timeout);
  }
  for (int wake = 0; wake < 200 && result.wait_for(milliseconds(50)) != std::future_status::ready;
       ++wake) {
    group[0].Wake();
  }
  ASSERT_EQ(result.wait_for(seconds(0)), std::future_status::ready);
  EXPECT_EQ(result.get().code(),
            GetParam() == AwaitPeer ? absl::StatusCode::kOk : absl::StatusCode::kUnavailable);
}

TEST(CommunicatorTest, CancelEndsAWaitForAPeerThatNeverConnects) {
  // Of a pair, one side dials and returns at once. Which one depends on the ports.
  for (int cancelled = 0, rank = 0; cancelled < 3; rank = 1 - rank) {
    LoopbackGroup group(2, std::chrono::hours(1));
    auto result =
        std::async(std::launch::async, [&] { return group[rank].Connect(group.rendezvous()); });
    result.wait_for(milliseconds(50));
    group[rank].Cancel();
    const absl::Status status = result.get();
    ASSERT_TRUE(status.ok() || absl::IsCancelled(status)) << status;
    cancelled += status.ok() ? 0 : 1;
  }
}

// Runs in a child process. It is frozen from when it listens until the parent thaws it.
[[noreturn]] void ListenAndFreeze(int rendezvous_pipe) {
  auto own = MakeGlooCommunicator({0, 2, "127.0.0.1", seconds(60)}).value();
  const std::string rendezvous = own->rendezvous();
  if (write(rendezvous_pipe, rendezvous.data(), rendezvous.size()) < 0) _exit(1);
  std::raise(SIGSTOP);
  std::this_thread::sleep_for(milliseconds(100));  // in which Gloo's thread takes the call
  own.reset();
  _exit(0);
}

TEST(CommunicatorTest, ARankSurvivesAPeerThatLeftBeforeItsCallWasTaken) {
  std::array<int, 2> ends{};
  ASSERT_EQ(pipe(ends.data()), 0);
  const pid_t listener = fork();
  ASSERT_GE(listener, 0);
  if (listener == 0) ListenAndFreeze(ends[1]);
  int status = 0;
  waitpid(listener, &status, WUNTRACED);
  ASSERT_TRUE(WIFSTOPPED(status));

  // The higher address is the one that calls.
  auto caller = MakeGlooCommunicator({1, 2, "127.0.0.2", seconds(60)}).value();
  std::array rendezvous = {caller->rendezvous(), caller->rendezvous()};
  EXPECT_GT(read(ends[0], rendezvous[0].data(), rendezvous[0].size()), 0);
  EXPECT_TRUE(IsOk(caller->Connect(rendezvous)));
  caller.reset();

  kill(listener, SIGCONT);
  waitpid(listener, &status, 0);
  EXPECT_EQ(status, 0);
  for (const int end : ends) close(end);
}

TEST(CommunicatorTest, NamesTheFlagWhenTheAddressIsNotLocal) {
  EXPECT_TRUE(
      FailsWith(MakeGlooCommunicator({0, 2, "192.0.2.1", seconds(1)}), "--advertise-address"));
}

class Tally {
 public:
  void Add(int64_t count) {
    const std::lock_guard lock(mutex_);
    total_ += count;
    changed_.notify_one();
  }
  bool Reaches(int64_t total) {
    std::unique_lock lock(mutex_);
    return changed_.wait_for(lock, seconds(30), [&] { return total_ == total; });
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t total_ = 0;
};

// A worker's loop, where a step serves one token for each message that has arrived.
void StepUntilClosed(Communicator& own, Inbox& inbox, Tally& seen) {
  for (StepHeader header; !inbox.closed();) {
    header.token_count = 0;
    while (inbox.Pop()) ++header.token_count;
    if (header.token_count == 0 && !own.Sleep().value_or(false)) continue;
    ++header.step;
    const auto headers = own.ExchangeHeaders(header);
    if (!headers.ok()) return;
    for (const StepHeader& theirs : *headers) {
      EXPECT_EQ(theirs.step, header.step);
      seen.Add(theirs.token_count);
    }
  }
}

TEST(CommunicatorTest, NoArrivalIsLostWhileTheGroupFallsAsleep) {
  constexpr int kRanks = 3;
  constexpr int kArrivals = 10000;
  LoopbackGroup group(kRanks);
  group.Connect();
  std::array<Inbox, kRanks> inboxes;
  Tally seen;
  std::jthread ranks([&] {
    group.OnEveryRank([&](Communicator& own) {
      inboxes[own.rank()].Attach(&own);
      StepUntilClosed(own, inboxes[own.rank()], seen);
    });
  });

  // Nothing more is sent until a burst is served, so no later arrival can rescue a lost one.
  std::minstd_rand random(1);
  bool lost = false;
  for (int sent = 0; sent < kArrivals && !lost;) {
    const int burst = std::min<int>(1 + random() % 3, kArrivals - sent);
    for (int index = 0; index < burst; ++index, ++sent) {
      random.discard(random() % 2000);  // a pause too short to sleep for
      inboxes[random() % kRanks].Push({});
    }
    lost = !seen.Reaches(int64_t{sent} * kRanks);
  }
  for (Inbox& inbox : inboxes) inbox.Close();
  ranks.join();
  EXPECT_FALSE(lost);
}

TEST(InboxTest, AMessageThatCameBeforeTheCommunicatorStillWakesOrCancelsIt) {
  const std::unique_ptr<Communicator> communicator = MakeSoloCommunicator();
  Inbox inbox;
  inbox.Push({});
  inbox.Attach(communicator.get());
  EXPECT_FALSE(communicator->Sleep().value());

  inbox.Attach(nullptr);
  control::CoordinatorMessage suspend;
  suspend.mutable_suspend();
  inbox.Push(suspend);
  inbox.Attach(communicator.get());
  EXPECT_TRUE(absl::IsCancelled(communicator->Sleep().status()));
  EXPECT_TRUE(inbox.epoch_ended());
  EXPECT_FALSE(inbox.Pop()->has_suspend());
  EXPECT_TRUE(inbox.Pop()->has_suspend());
  EXPECT_FALSE(inbox.epoch_ended());
}

}  // namespace
}  // namespace conclave::worker
