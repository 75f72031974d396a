// A coordinator and its workers as threads of one process, where ThreadSanitizer sees them all.

#include <algorithm>
#include <csignal>
#include <deque>
#include <future>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "coordinator/core.h"
#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/cluster/memory_link.h"
#include "tests/cluster/memory_network.h"
#include "tests/status_expectations.h"
#include "worker/worker.h"

namespace conclave {
namespace {

using Answers = std::vector<std::vector<int32_t>>;

constexpr int kRequests = 6;
constexpr int kTokens = 120;

frontend::ServedModel OpenWithDummyWeights(checkpoint::DraftCheckpoint& files) {
  files.Configure(R"({"max_position_embeddings": 512})");
  files.Write();
  files.folder.Write("tokenizer.json", R"({"decoder": {"type": "ByteLevel"},
      "model": {"type": "BPE", "vocab": {"a": 0, "b": 1}, "merges": []}})");
  return frontend::ServedModel::Open(files.folder.path(), {.dummy_weights = true}).value();
}

coordinator::CoordinatorOptions OptionsFor(const checkpoint::DraftCheckpoint& files,
                                           const frontend::ServedModel& model, int ranks) {
  coordinator::CoordinatorOptions options{
      .front_end = {.model_names = {"tiny"}, .recovery_timeout = std::chrono::seconds(60)},
      .rank_count = ranks};
  options.deadlines.set_heartbeat_timeout_ms(5000);
  options.deadlines.set_stall_timeout_ms(60'000);
  options.deadlines.set_drain_timeout_ms(60'000);
  control::EngineSettings& engine = options.engine;
  engine.set_model(files.folder.path().string());
  engine.set_checkpoint_fingerprint(model.checkpoint->fingerprint());
  engine.set_dummy_weights(true);
  engine.set_cache_type("float32");
  engine.set_block_size(16);
  engine.set_kv_cache_tokens(2048);
  engine.set_max_num_seqs(kRequests);
  engine.set_max_num_batched_tokens(32);
  engine.set_prefix_caching(true);
  engine.set_exchange_timeout_seconds(60);
  engine.set_expert_parallel_size(ranks);
  return options;
}

v1::GenerateRequest SampledRequest(int seed) {
  v1::GenerateRequest request;
  for (int position = 0; position <= 9 * seed; ++position) {
    request.mutable_tokens()->add_ids(position % 7);
  }
  request.mutable_sampling()->set_seed(seed);
  request.mutable_sampling()->set_temperature(1);
  request.mutable_sampling()->set_top_k(5);
  request.mutable_sampling()->set_max_tokens(kTokens);
  request.mutable_sampling()->set_ignore_eos(true);
  return request;
}

class Cluster {
 public:
  explicit Cluster(int ranks) : options_(OptionsFor(files_, model_, ranks)) {
    std::signal(SIGPIPE, SIG_IGN);
    loop_.Every(coordinator::kTickPeriod, [this] { core_.keeper().Tick(); });
    coordinator_ = std::jthread([this] { loop_.Run(); });
    for (int rank = 0; rank < ranks; ++rank) AddWorker();
    AwaitEveryRank();
  }

  ~Cluster() {
    for (Member& member : members_) member.worker->Drain();
    for (Member& member : members_) member.thread.join();
    loop_.Stop();
  }

  void AddWorker() {
    Member& member = members_.emplace_back();
    worker::WorkerOptions options{.advertise_address = "127.0.0.1", .local = {.threads = 2}};
    options.dial = [this, &member](const std::string&, const ControlCredentials&,
                                   worker::Inbox& inbox) {
      auto link = std::make_shared<MemoryLink>(core_.keeper(), inbox);
      std::unique_ptr<worker::CoordinatorLink> end = link->WorkersEnd(loop_);
      loop_.Post([&member, link] { member.link = link; });
      return end;
    };
    options.make_communicator = [this](const worker::CommunicatorOptions& wanted) {
      return network_.MakeCommunicator(wanted);
    };
    member.worker.emplace(std::move(options), member.vitals);
    member.thread = std::jthread([&member] { EXPECT_TRUE(IsOk(member.worker->Run())); });
  }

  void AwaitEveryRank() {
    const auto ready = [](const v1::Rank& rank) { return rank.state() == "ready"; };
    while (!std::ranges::all_of(
        OnLoop([this] { return core_.front_end().DescribeCluster(); }).ranks(), ready)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
    }
  }

  // Runs the requests side by side. `disturb` is called on the event loop when they are half done.
  Answers Answer(const std::function<void()>& disturb = [] {}) {
    Answers answers(kRequests);
    std::vector<std::promise<void>> ends(kRequests);
    int total = 0;
    const auto on_reply = [&](int index, const absl::StatusOr<v1::GenerateReply>& reply) {
      EXPECT_TRUE(IsOk(reply));
      if (!reply.ok()) return ends[index].set_value();
      for (const int32_t token : reply->token_ids()) {
        answers[index].push_back(token);
        if (++total == kRequests * kTokens / 2) loop_.Post(disturb);
      }
      if (reply->finish_reason() != v1::FINISH_REASON_UNSPECIFIED) ends[index].set_value();
    };
    OnLoop([&] {
      for (int index = 0; index < kRequests; ++index) {
        core_.front_end().Generate(frontend::kFirstClient, {SampledRequest(index)},
                                   std::bind_front(on_reply, index),
                                   /*on_accepted=*/nullptr);
      }
    });
    for (std::promise<void>& end : ends) end.get_future().wait();
    // The last handler may not have returned yet.
    OnLoop([] {});
    return answers;
  }

  // These two are for `disturb`.
  void BreakStreamOf(int worker) { members_[worker].link->Break(); }
  void Drain(int worker) { members_[worker].worker->Drain(); }

  uint64_t epoch() {
    return OnLoop([this] { return core_.front_end().DescribeCluster().epoch(); });
  }

 private:
  struct Member {
    worker::Vitals vitals;
    std::optional<worker::Worker> worker;
    std::shared_ptr<MemoryLink> link;  // belongs to the event loop
    std::jthread thread;
  };

  template <typename Work>
  std::invoke_result_t<Work> OnLoop(Work work) {
    auto task = std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(work);
    auto result = task->get_future();
    loop_.Post([task] { (*task)(); });
    return result.get();
  }

  checkpoint::DraftCheckpoint files_;
  const frontend::ServedModel model_ = OpenWithDummyWeights(files_);
  const coordinator::CoordinatorOptions options_;
  net::EventLoop loop_;
  coordinator::Core core_{options_, model_, loop_};
  MemoryNetwork network_;
  std::deque<Member> members_;
  std::jthread coordinator_;
};

class ClusterTest : public testing::Test {
 protected:
  const Answers expected_ = Cluster(1).Answer();
  Cluster cluster_{3};
};

TEST_F(ClusterTest, AnswersAsOneRankDoes) {
  EXPECT_EQ(expected_.front().size(), kTokens);
  EXPECT_NE(expected_.front(), expected_.back());
  EXPECT_EQ(cluster_.Answer(), expected_);
}

TEST_F(ClusterTest, LosesNoTokenWithAStream) {
  for (int worker = 0; worker < 3; ++worker) {
    const uint64_t before = cluster_.epoch();
    EXPECT_EQ(cluster_.Answer([&] { cluster_.BreakStreamOf(worker); }), expected_);
    cluster_.AwaitEveryRank();
    EXPECT_GE(cluster_.epoch(), before + 2);
  }
}

TEST_F(ClusterTest, LosesNoTokenWithEveryStream) {
  const auto break_all = [&] {
    for (int worker = 0; worker < 3; ++worker) cluster_.BreakStreamOf(worker);
  };
  EXPECT_EQ(cluster_.Answer(break_all), expected_);
}

TEST_F(ClusterTest, ReplacesADrainingWorkerUnderLoad) {
  EXPECT_EQ(cluster_.Answer([&] { cluster_.Drain(1); }), expected_);
  cluster_.AddWorker();
  EXPECT_EQ(cluster_.Answer(), expected_);
  cluster_.AwaitEveryRank();
  EXPECT_EQ(cluster_.Answer(), expected_);
}

}  // namespace
}  // namespace conclave
