// Whole steps of small models: the order of their parts, and the seams between them.

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <string>

#include <gtest/gtest.h>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"
#include "worker/exchange/row_exchange.h"
#include "worker/group_member.h"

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
class ScriptedExchange final : public RowExchange {
 public:
  enum class Moment : uint8_t { kNever, kBeginDispatch, kFinishDispatch };

  // At `erases` it zeroes the layer's input, of which the routed experts have a copy.
  explicit ScriptedExchange(Script& script, Moment erases = Moment::kNever)
      : script_(script), erases_(erases) {}

  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int /*layer*/, const RoutedRows& own) override {
    own_ = own;
    copy_.assign(own.rows.floats(), own.rows.row(own.rows.count));
    if (erases_ == Moment::kBeginDispatch) std::fill_n(own_.rows.floats(), copy_.size(), 0);
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override {
    if (erases_ == Moment::kFinishDispatch) std::fill_n(own_.rows.floats(), copy_.size(), 0);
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
  absl::Status Verify(const checkpoint::Checkpoint& /*checkpoint*/,
                      const kernels::SelfCheckShapes& /*shapes*/) override {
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
  }

  // The rank holds every expert.
  void Join() {
    member_.reset();
    control::Epoch epoch;
    epoch.set_group_size(kind_ == Kind::kCpu ? 1 : 2);
    for (int layer = 0; layer < checkpoint::DraftCheckpoint::kLayers; ++layer) {
      auto& owners = *epoch.add_layers()->mutable_owners();
      for (int expert = 0; expert < checkpoint::DraftCheckpoint::kExperts; ++expert) {
        owners.Add(0);
      }
    }
    ASSERT_TRUE(
        IsOk(engine->HoldExperts(PlacementOf(epoch), epoch.group_rank(), [] { return false; })));
    const auto make = [&](const CommunicatorOptions&) -> std::unique_ptr<Communicator> {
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

  // Steps until no request is left.
  void Serve(const std::function<void(const control::StepReport&)>& read) {
    bool is_idle = false;
    const auto send_report = [&] {
      const std::optional<control::StepReport> report = engine->TakeReport();
      if (!report) return;
      if (report->computed_tokens() > 0) script.events += 't';
      is_idle = report->load().running() + report->load().waiting() == 0;
      read(*report);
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
    EXPECT_TRUE(IsOk(engine.runner().RunPass(plan, {&header, 1}, graphs, result)));
    return result.sampled_scores.at(1).logprob;
  };
  EXPECT_NE(best_logprob(Moment::kBeginDispatch), best_logprob(Moment::kNever));
  EXPECT_EQ(best_logprob(Moment::kFinishDispatch), best_logprob(Moment::kNever));
}

// Like DeepEP, it delivers the rows sorted by expert, and does the weighted sum by itself.
class SortingExchange final : public ExpertExchange {
 public:
  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return true; }
  absl::Status Dispatch(const MoeCall& /*call*/) override { return {}; }

  absl::StatusOr<GroupedRows> Receive(const MoeCall& call) override {
    const int assignments = call.rows.count * call.routing.per_row;
    sorted_.clear();
    in_order_.clear();
    slots_.resize(assignments);
    for (int expert = 0; expert < call.experts; ++expert) {
      call.offsets[expert] = std::ssize(in_order_);
      for (int assignment = 0; assignment < assignments; ++assignment) {
        if (call.routing.experts[assignment] != expert) continue;
        const int row = assignment / call.routing.per_row;
        sorted_.insert(sorted_.end(), call.rows.row(row), call.rows.row(row + 1));
        slots_[assignment] = in_order_.emplace_back(in_order_.size());
      }
    }
    call.offsets[call.experts] = assignments;
    return GroupedRows{{sorted_.data(), assignments, call.rows.width},
                       {call.experts, call.offsets, in_order_.data()},
                       assignments};
  }

  absl::Status Combine(const MoeCall& call, Rows outputs, float scale, Rows sums) override {
    for (int assignment = 0; assignment < std::ssize(slots_); ++assignment) {
      for (int column = 0; column < sums.width; ++column) {
        sums.row(assignment / call.routing.per_row)[column] +=
            scale * call.routing.weights[assignment] * outputs.row(slots_[assignment])[column];
      }
    }
    return {};
  }

 private:
  std::vector<float> sorted_;
  std::vector<int32_t> in_order_;
  std::vector<int32_t> slots_;
};

class RunnerTest : public testing::TestWithParam<const char*> {
 protected:
  RunnerTest() {
    rank_.Join();
    for (int id = 2; id < 5; ++id) rank_.engine->scheduler().Add(Request(id, 1));
    plan_ = rank_.engine->scheduler().Plan();
    // The plan is all that the runner needs.
    rank_.engine->scheduler().AbortAll();
  }

  std::vector<float> Logprobs(const StepPlan& plan, ExpertExchange& exchange) const {
    Engine& engine = *rank_.engine;
    StepGraphs graphs(engine.backend(), exchange, engine.max_step_tokens());
    const StepHeader header{.token_count = std::ssize(plan.tokens)};
    StepResult result;
    EXPECT_TRUE(IsOk(engine.runner().RunPass(plan, {&header, 1}, graphs, result)));
    std::vector<float> logprobs;
    for (const kernels::TokenScore& score : result.sampled_scores)
      logprobs.push_back(score.logprob);
    EXPECT_FALSE(logprobs.empty());
    return logprobs;
  }

  Rank rank_{Kind::kCpu, GetParam(), 128};
  StepPlan plan_;
  const std::unique_ptr<ExpertExchange> local_ = MakeLocalExchange();
};

INSTANTIATE_TEST_SUITE_P(Models, RunnerTest,
                         testing::Values("{}", kSharedExperts, kLatents, kCompressed));

// The two sum in different orders.
TEST_P(RunnerTest, AnExchangeMayGroupAndCombineByItself) {
  SortingExchange sorting;
  const std::vector<float> expected = Logprobs(plan_, *local_);
  const std::vector<float> found = Logprobs(plan_, sorting);
  ASSERT_EQ(found.size(), expected.size());
  for (size_t index = 0; index < found.size(); ++index)
    EXPECT_NEAR(found[index], expected[index], 1e-4);
}

TEST_P(RunnerTest, RowsAreRotatedByTheirPositionsAndNotByTheirPlacesInTheCache) {
  StepPlan stretched = plan_;
  for (int32_t& position : stretched.positions) position *= 3;
  EXPECT_NE(Logprobs(stretched, *local_), Logprobs(plan_, *local_));
}

TEST(ActivationTypeTest, OneThatTheKernelsDoNotTakeIsRefused) {
  checkpoint::DraftCheckpoint files;
  files.Write();
  const auto dummy = checkpoint::Checkpoint::OpenDummy(files.folder.path()).value();
  const std::unique_ptr<Backend> cpu = MakeCpuBackend({.threads = 1}, {}).value();
  Pulse pulse;
  EXPECT_TRUE(FailsWith(Runner::Load(*dummy, *cpu, pulse, {{16, 1, Encoding::kBfloat16}, {}}),
                        "the cpu kernels take no bfloat16 activations"));
}

TEST_P(RunnerTest, TheScratchFollowsTheTypeOfTheActivations) {
  checkpoint::DraftCheckpoint files;
  files.Configure(GetParam());
  files.Write();
  const auto dummy = checkpoint::Checkpoint::OpenDummy(files.folder.path()).value();
  const LayerStack layers = LayerStack::ForDryRun(*dummy);
  const auto bytes = [&](Encoding type) {
    return Workspace::Allocate(layers, {4096, 8, type}, kernels::Arena::Counter())->memory.bytes();
  };
  // Indices and the router's logits stay as wide as they were.
  EXPECT_GT(bytes(Encoding::kBfloat16), bytes(Encoding::kFloat32) / 2);
  EXPECT_LT(bytes(Encoding::kBfloat16), bytes(Encoding::kFloat32) * 2 / 3);
}

}  // namespace
}  // namespace conclave::worker
