// Whole steps of small models: the order of their parts, and what they allocate.

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <string>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/worker/allocation_counter.h"
#include "tests/worker/loopback_group.h"
#include "worker/group_member.h"
#include "worker/link/outbox.h"

namespace conclave::worker {
namespace {

constexpr const char* kSharedExperts = R"({"architectures": ["Glm4MoeForCausalLM"],
    "model_type": "glm4_moe", "head_dim": 8, "n_routed_experts": 5, "n_shared_experts": 1,
    "first_k_dense_replace": 0})";
constexpr const char* kWindows = R"({"use_sliding_window": true, "sliding_window": 20})";
constexpr const char* kLatents = R"({"architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3", "num_key_value_heads": 4, "head_dim": 8, "q_lora_rank": 16,
    "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 8, "v_head_dim": 8,
    "n_routed_experts": 5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 0})";
constexpr const char* kCompressed = R"({"architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4", "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16,
    "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 16,
    "compress_ratios": [4, 0], "index_n_heads": 2, "index_head_dim": 16, "index_topk": 8,
    "hc_mult": 2, "hidden_size": 16, "n_routed_experts": 5, "n_shared_experts": 1,
    "num_hash_layers": 0, "scoring_func": "sqrtsoftplus"})";

// What a rank does, as letters: r replays the layers, f finishes a step, and t reports tokens.
struct Script {
  std::string events;
  std::function<bool()> breaks = [] { return false; };  // asked at each round with the peers
};

// For a rank that holds every expert.
class ScriptedExchange final : public ExpertExchange {
 public:
  enum class Moment : uint8_t { kNever, kBeginDispatch, kFinishDispatch };

  // At `erases` it zeroes the layer's input, of which the routed experts have a copy.
  explicit ScriptedExchange(Script& script, Moment erases = Moment::kNever)
      : script_(script), erases_(erases) {}

  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int /*layer*/, const RoutedRows& own) override {
    own_ = own;
    copy_.assign(own.rows.data, own.rows.row(own.rows.count));
    if (erases_ == Moment::kBeginDispatch) std::fill_n(own_.rows.data, copy_.size(), 0);
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override {
    if (erases_ == Moment::kFinishDispatch) std::fill_n(own_.rows.data, copy_.size(), 0);
    own_.rows.data = copy_.data();
    return own_;
  }
  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    computed_ = computed;
    return absl::OkStatus();
  }
  absl::StatusOr<ExpertOutputs> FinishCombine() override { return computed_; }

  absl::Status ConfirmStep() override {
    if (script_.breaks()) return Unavailable("the peer did not finish");
    script_.events += 'f';
    return absl::OkStatus();
  }

 private:
  Script& script_;
  const Moment erases_;
  RoutedRows own_;
  std::vector<float> copy_;
  ExpertOutputs computed_;
};

// Stands for a peer that has no requests and no experts.
class IdlePeer final : public Communicator {
 public:
  explicit IdlePeer(Script& script) : script_(script) {}

  int rank() const override { return 0; }
  int size() const override { return 2; }
  std::string rendezvous() const override { return {}; }
  absl::Status Connect(std::span<const std::string> /*rendezvous*/) override { return {}; }
  absl::StatusOr<bool> Sleep() override { return false; }
  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    if (script_.breaks()) return Unavailable("the peer sent no header");
    headers_ = {own, {own.incarnation, own.epoch, own.step}};
    return headers_;
  }
  absl::Status BeginAllToAll(std::span<const Transfer> /*transfers*/) override { return {}; }
  absl::Status FinishAllToAll() override { return {}; }
  void Wake() override {}
  void Cancel() override {}

 private:
  Script& script_;
  std::array<StepHeader, 2> headers_;
};

// Leaves what Gloo allocates out of the count.
class UncountedGloo final : public Communicator {
 public:
  explicit UncountedGloo(Communicator& gloo) : gloo_(gloo) {}

  int rank() const override { return gloo_.rank(); }
  int size() const override { return gloo_.size(); }
  std::string rendezvous() const override { return {}; }
  absl::Status Connect(std::span<const std::string> /*rendezvous*/) override { return {}; }
  absl::StatusOr<bool> Sleep() override { return gloo_.Sleep(); }
  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    return Uncounted([&] { return gloo_.ExchangeHeaders(own); });
  }
  absl::Status BeginAllToAll(std::span<const Transfer> transfers) override {
    return Uncounted([&] { return gloo_.BeginAllToAll(transfers); });
  }
  absl::Status FinishAllToAll() override { return gloo_.FinishAllToAll(); }
  void Wake() override { gloo_.Wake(); }
  void Cancel() override { gloo_.Cancel(); }

 private:
  template <typename Call>
  static std::invoke_result_t<Call> Uncounted(Call call) {
    const int64_t before = AllocationCount();
    auto result = call();
    AllocationCount() = before;
    return result;
  }

  Communicator& gloo_;
};

enum class Kind : uint8_t { kCpu, kEagerGpu, kGpu };

// The CPU, with a GPU's traits. A replay runs the layers again.
class GpuLikeBackend final : public Backend {
 public:
  GpuLikeBackend(Kind kind, Script& script) : script_(script) {
    traits_.asynchronous = true;
    traits_.max_recorded_rows = kind == Kind::kGpu ? 16 : 0;
  }

  kernels::Device& device() override { return cpu_->device(); }
  const Traits& traits() const override { return traits_; }
  absl::Status Verify(const checkpoint::Checkpoint& /*checkpoint*/, Encoding /*cache*/) override {
    return {};
  }
  absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& /*setup*/) override {
    return std::make_unique<ScriptedExchange>(script_);
  }
  absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& queue_work) override {
    return [this, queue_work] {
      script_.events += 'r';
      CONCLAVE_CHECK(queue_work().ok());
    };
  }

 private:
  Script& script_;
  const std::unique_ptr<Backend> cpu_ = MakeCpuBackend({.threads = 1}, {}).value();
  Traits traits_ = cpu_->traits();
};

// A worker's stepping thread, without the coordinator.
class Rank {
 public:
  Rank(Kind kind, const char* config, int cache_tokens) : kind_(kind) {
    files_.Configure(config);
    files_.Write();
    std::unique_ptr<checkpoint::Checkpoint> checkpoint =
        checkpoint::Checkpoint::OpenDummy(files_.folder.path()).value();
    control::EngineSettings settings;
    settings.set_checkpoint_fingerprint(checkpoint->fingerprint());
    settings.set_cache_type("float32");
    settings.set_block_size(16);
    settings.set_kv_cache_tokens(cache_tokens);
    settings.set_max_num_seqs(4);
    settings.set_max_num_batched_tokens(32);
    settings.set_prefix_caching(true);
    settings.set_expert_parallel_size(2);
    std::unique_ptr<Backend> backend = kind == Kind::kCpu
                                           ? MakeCpuBackend({.threads = 1}, {}).value()
                                           : std::make_unique<GpuLikeBackend>(kind, script);
    engine = Engine::Load(settings, std::move(checkpoint), std::move(backend), watch_).value();
    script.events.reserve(1 << 16);
  }

  // Without `gloo` the rank holds every expert.
  void Join(Communicator* gloo = nullptr) {
    member_.reset();
    control::Epoch epoch;
    epoch.set_group_size(gloo == nullptr && kind_ == Kind::kCpu ? 1 : 2);
    epoch.set_group_rank(gloo == nullptr ? 0 : gloo->rank());
    for (int layer = 0; layer < checkpoint::DraftCheckpoint::kLayers; ++layer) {
      auto& owners = *epoch.add_layers()->mutable_owners();
      for (int expert = 0; expert < checkpoint::DraftCheckpoint::kExperts; ++expert) {
        owners.Add(gloo == nullptr ? 0 : expert % 2);
      }
    }
    ASSERT_TRUE(
        IsOk(engine->HoldExperts(PlacementOf(epoch), epoch.group_rank(), [] { return false; })));
    const auto make = [&](const CommunicatorOptions&) -> std::unique_ptr<Communicator> {
      if (gloo != nullptr) return std::make_unique<UncountedGloo>(*gloo);
      return std::make_unique<IdlePeer>(script);
    };
    member_ = GroupMember::Listen(epoch, "", make, *engine, inbox_).value();
  }

  void Submit(const control::Submit& submit) {
    control::CoordinatorMessage message;
    *message.mutable_submit() = submit;
    inbox_.Push(message);
  }

  void Abort(uint64_t request) {
    control::CoordinatorMessage message;
    message.mutable_abort()->mutable_id()->set_request(request);
    inbox_.Push(message);
  }

  // Steps until no request is left. Reports reach `read` through an outbox.
  void Serve(const std::function<void(const control::StepReport&)>& read) {
    bool is_idle = false;
    const auto send_report = [&] {
      const control::StepReport* report = engine->TakeReport();
      if (report == nullptr) return;
      if (report->computed_tokens() > 0) script.events += 't';
      is_idle = report->load().running() + report->load().waiting() == 0;
      outbox_.Push([&](control::WorkerMessage& queued) { *queued.mutable_report() = *report; });
      outbox_.WriteNext([&](const control::WorkerMessage& message) { read(message.report()); });
    };
    while (true) {
      while (const std::optional<control::CoordinatorMessage> message = inbox_.Pop()) {
        if (message->has_submit()) engine->scheduler().Add(message->submit());
        if (message->has_abort()) engine->scheduler().Abort(message->abort().id());
      }
      send_report();
      if (is_idle && !inbox_.has_news()) return;
      if (!is_idle && !member_->Step(send_report).ok()) Join();
    }
  }

  Script script;

 private:
  const Kind kind_;
  checkpoint::DraftCheckpoint files_;
  StepWatch watch_;
  Inbox inbox_;
  Outbox outbox_;

 public:
  std::unique_ptr<Engine> engine;

 private:
  std::unique_ptr<GroupMember> member_;
};

control::Submit Request(int id, int max_tokens) {
  control::Submit submit;
  submit.mutable_id()->set_request(id);
  for (int position = 0; position <= id % 5 * 4; ++position) submit.add_tokens(position % 7);
  submit.set_prompt_length(submit.tokens_size());
  control::Decoding& decoding = *submit.mutable_decoding();
  decoding.set_max_tokens(max_tokens);
  decoding.set_seed(id);
  decoding.set_temperature(1);
  decoding.set_top_k(id % 2 * 12);
  decoding.set_top_p(id % 4 == 0 ? 0.9F : 1);
  decoding.set_repetition_penalty(1);
  decoding.set_logprobs(2);
  return submit;
}

control::Submit VariedRequest(int id) {
  control::Submit submit = Request(id, 30 + id % 7 * 6);
  control::Decoding& decoding = *submit.mutable_decoding();
  if (id % 3 == 0) decoding.set_frequency_penalty(0.7F);
  if (id % 2 == 0) decoding.add_stop_tokens(id % 11);
  decoding.set_min_tokens(id % 4 * 8);
  return submit;
}

// By request: each token and its log-probability.
using Answers = std::map<uint64_t, std::vector<std::pair<int32_t, float>>>;

void Record(const control::StepReport& report, Answers& answers) {
  for (const control::Progress& progress : report.progress()) {
    for (int index = 0; index < progress.tokens_size(); ++index) {
      answers[progress.id().request()].emplace_back(progress.tokens(index),
                                                    progress.logprobs(index).actual().logprob());
    }
  }
}

size_t CountOf(std::string_view part, std::string_view text) {
  size_t count = 0;
  for (size_t at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
  return count;
}

std::string EventsOfOneRequest(Kind kind) {
  Rank rank(kind, "{}", 64);
  rank.Join();
  rank.Submit(Request(0, 5));
  rank.Serve([](const control::StepReport&) {});
  return rank.script.events;
}

// The first step of a size runs plainly, and the second is recorded, which takes too long.
TEST(OverlapTest, TheNextStepIsReplayedBeforeAStepIsReported) {
  EXPECT_EQ(EventsOfOneRequest(Kind::kGpu), "ftrfrtfrtfrtft");
  EXPECT_EQ(EventsOfOneRequest(Kind::kEagerGpu), "ftftftftft");
}

class OverlapEqualityTest : public testing::TestWithParam<std::tuple<Kind, const char*>> {};

INSTANTIATE_TEST_SUITE_P(Models, OverlapEqualityTest,
                         testing::Combine(testing::Values(Kind::kGpu, Kind::kEagerGpu),
                                          testing::Values("{}", kWindows, kLatents, kCompressed)));

TEST_P(OverlapEqualityTest, GivesWhatThePlainOrderGivesEachRequestAlone) {
  constexpr int kRequests = 40;
  const auto [kind, config] = GetParam();
  Answers expected;
  Rank plain(Kind::kCpu, config, 128);
  plain.Join();
  for (int id = 0; id < kRequests; ++id) {
    plain.Submit(VariedRequest(id));
    plain.Serve([&](const control::StepReport& report) { Record(report, expected); });
  }

  Rank rank(kind, config, 128);
  std::minstd_rand random(1);
  int broken = 0;
  rank.script.breaks = [&] { return random() % 80 == 0 && ++broken > 0; };
  rank.Join();
  Answers found;
  std::vector<uint64_t> aborted;
  int submitted = 0;
  int preemptions = 0;
  int stopped = 0;
  const auto read = [&](const control::StepReport& report) {
    Record(report, found);
    preemptions += report.preemptions();
    stopped += std::ranges::count(report.progress(), v1::FINISH_REASON_STOP,
                                  &control::Progress::finish_reason);
    if (submitted < kRequests && random() % 20 == 0) rank.Submit(VariedRequest(submitted++));
    if (report.progress_size() > 0 && random() % 150 == 0) {
      rank.Abort(aborted.emplace_back(report.progress(0).id().request()));
    }
  };
  while (submitted < kRequests) {
    rank.Submit(VariedRequest(submitted++));
    rank.Serve(read);
  }

  for (const uint64_t id : aborted) expected[id].resize(found[id].size());
  EXPECT_EQ(found, expected);
  EXPECT_GT(broken, 5);
  EXPECT_GT(preemptions, 0);
  EXPECT_GT(stopped, 5);
  EXPECT_FALSE(aborted.empty());
  if (kind == Kind::kGpu) {
    EXPECT_GT(CountOf("frt", rank.script.events), 200);
  }
}

TEST(SharedExpertsTest, ReadTheirInputBetweenTheDispatchsBeginAndFinish) {
  using Moment = ScriptedExchange::Moment;
  Rank rank(Kind::kCpu, kSharedExperts, 64);
  rank.Join();
  Engine& engine = *rank.engine;
  engine.scheduler().Add(Request(1, 1));
  const StepPlan& plan = engine.scheduler().Plan();
  const auto best_logprob = [&](Moment erases) {
    ScriptedExchange exchange(rank.script, erases);
    StepGraphs graphs(engine.backend(), exchange, engine.max_step_tokens());
    const StepHeader header{.token_count = std::ssize(plan.tokens)};
    StepResult result;
    EXPECT_TRUE(IsOk(engine.RunPass(plan, {&header, 1}, exchange, graphs, result)));
    return result.sampled_scores.at(1).logprob;
  };
  EXPECT_NE(best_logprob(Moment::kBeginDispatch), best_logprob(Moment::kNever));
  EXPECT_EQ(best_logprob(Moment::kFinishDispatch), best_logprob(Moment::kNever));
}

// Three sequences are padded to four rows. They grow sevenfold, take pages that were never used,
// and then evict those of an earlier request. Returns the allocations of 180 steps.
int64_t AllocationsOfSteadySteps(Rank& rank) {
  constexpr int kTokens = 200;
  rank.Submit(Request(4, 100));
  const int64_t at_start = AllocationCount();
  rank.Serve([](const control::StepReport&) {});
  EXPECT_GT(AllocationCount(), at_start) << "a request's arrival allocates";

  for (int id = 0; id < 3; ++id) rank.Submit(Request(id, kTokens));
  std::vector<int64_t> counts;
  counts.reserve(2 * kTokens);
  rank.Serve([&](const control::StepReport&) { counts.push_back(AllocationCount()); });
  return counts.at(190) - counts.at(10);
}

class AllocationTest : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int kCacheTokens = 640;

  void SetUp() override {
    if (!CountsAllocations()) GTEST_SKIP() << "a sanitizer has the allocator";
  }
};

INSTANTIATE_TEST_SUITE_P(Models, AllocationTest,
                         testing::Values("{}", kWindows, kSharedExperts, kLatents, kCompressed));

TEST_P(AllocationTest, SteadyStepsOfOneRankAllocateNothing) {
  for (const Kind kind : {Kind::kCpu, Kind::kEagerGpu, Kind::kGpu}) {
    Rank rank(kind, GetParam(), kCacheTokens);
    rank.Join();
    EXPECT_EQ(AllocationsOfSteadySteps(rank), 0) << "kind " << static_cast<int>(kind);
  }
}

TEST_P(AllocationTest, SteadyStepsOfAGroupAllocateNothingOutsideGloo) {
  LoopbackGroup group(2);
  group.Connect();
  group.OnEveryRank([&](Communicator& gloo) {
    Rank rank(Kind::kCpu, GetParam(), kCacheTokens);
    rank.Join(&gloo);
    EXPECT_EQ(AllocationsOfSteadySteps(rank), 0);
  });
}

}  // namespace
}  // namespace conclave::worker
