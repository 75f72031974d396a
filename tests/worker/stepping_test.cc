// Whole steps of small models: the order of their parts, and the seams between them.

#include <algorithm>
#include <map>
#include <random>
#include <string>

#include <gtest/gtest.h>

#include "tests/worker/scripted_rank.h"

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
    "compress_ratios": [4, 0, 0], "index_n_heads": 2, "index_head_dim": 16, "index_topk": 8,
    "hc_mult": 2, "hidden_size": 16, "n_routed_experts": 5, "n_shared_experts": 1,
    "num_hash_layers": 0, "scoring_func": "sqrtsoftplus"})";
constexpr const char* kSharedEntries = R"({"architectures": ["DeepseekV41ForCausalLM"],
    "model_type": "deepseek_v41", "num_key_value_heads": 1, "head_dim": 32, "q_lora_rank": 16,
    "qk_rope_head_dim": 8, "o_groups": 2, "o_lora_rank": 16, "sliding_window": 4,
    "compress_ratios": [2, 2, 0], "kv_source_layer_ids": [0], "index_source_layer_ids": [0],
    "index_n_heads": 2, "index_head_dim": 16, "index_topk": 8, "hc_mult": 2, "hidden_size": 16,
    "n_routed_experts": 5, "dspark_block_size": 5, "dspark_noise_token_id": 1,
    "dspark_markov_rank": 8, "dspark_target_layer_ids": [1], "dspark_n_routed_experts": 5,
    "dspark_num_experts_per_tok": 2})";
constexpr const char* kLinear = R"({"architectures": ["Qwen3_5MoeForCausalLM"],
    "model_type": "qwen3_5_moe_text", "head_dim": 8, "full_attention_interval": 2,
    "linear_num_key_heads": 1, "linear_num_value_heads": 2, "linear_key_head_dim": 8,
    "linear_value_head_dim": 8, "shared_expert_intermediate_size": 8})";

using scripted::Kind;
using scripted::Rank;
using scripted::ScriptedExchange;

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
  if (id % 5 < 2) decoding.set_repetition_penalty(1.4F);
  if (id % 7 == 0) (*decoding.mutable_logit_bias())[id % 5] = 2;
  if (id % 4 != 1) decoding.clear_logprobs();
  if (id % 2 == 0) decoding.add_stop_tokens(id % 11);
  decoding.set_min_tokens(id % 4 * 8);
  return submit;
}

// By request: each token, and its log-probability if that was asked for.
using Answers = std::map<uint64_t, std::vector<std::pair<int32_t, float>>>;

void Record(const control::StepReport& report, Answers& answers) {
  for (const control::Progress& progress : report.progress()) {
    for (int index = 0; index < progress.tokens_size(); ++index) {
      answers[progress.id().request()].emplace_back(
          progress.tokens(index),
          progress.logprobs().empty() ? 0 : progress.logprobs(index).actual().logprob());
    }
  }
}

std::string EventsOfOneRequest(Kind kind) {
  Rank rank(kind, "{}", 64);
  rank.Join();
  control::Submit submit = Request(0, 4);
  submit.mutable_decoding()->clear_logprobs();
  rank.Submit(submit);
  rank.Serve([](const control::StepReport&) {});
  return rank.script.events;
}

// The first step of a size runs plainly. After it, the layers and the head are each replayed.
TEST(OverlapTest, TheNextStepIsQueuedBeforeAStepIsFinished) {
  EXPECT_EQ(EventsOfOneRequest(Kind::kGpu), "lrlrftrlrftrlrftft");
  EXPECT_EQ(EventsOfOneRequest(Kind::kEagerGpu), "llftlftlftft");
}

TEST(OverlapTest, NothingIsQueuedAheadOfAPeerThatMustCommitFirst) {
  Rank rank(Kind::kEagerGpu, "{}", 64);
  rank.script.peer_needs_commit = [] { return true; };
  rank.Join();
  rank.Submit(Request(0, 4));
  rank.Serve([](const control::StepReport&) {});
  EXPECT_EQ(rank.script.events, "lftlftlftlft");
}

TEST(OverlapTest, NothingIsPlannedDuringALongStep) {
  Rank rank(Kind::kEagerGpu, R"({"max_position_embeddings": 2048})", 2048, 0, /*step_tokens=*/2048);
  rank.Join();
  control::Submit submit = Request(0, 4);
  submit.mutable_tokens()->Resize(1025, 1);
  submit.set_prompt_length(submit.tokens_size());
  rank.Submit(submit);
  rank.Serve([](const control::StepReport&) {});
  EXPECT_EQ(rank.script.events, "lftllftlftft");
}

// The number is how many tokens an MTP block or DSpark drafts.
using DraftingModel = std::pair<const char*, int>;
class OverlapEqualityTest : public testing::TestWithParam<std::tuple<Kind, DraftingModel>> {};

INSTANTIATE_TEST_SUITE_P(
    Models, OverlapEqualityTest,
    testing::Combine(testing::Values(Kind::kGpu, Kind::kEagerGpu),
                     testing::Values(DraftingModel("{}", 0), DraftingModel(kWindows, 0),
                                     DraftingModel(kLatents, 2), DraftingModel(kCompressed, 0),
                                     DraftingModel(kCompressed, 4),
                                     DraftingModel(kSharedEntries, 5), DraftingModel(kLinear, 0),
                                     DraftingModel(kLinear, 4))));

// From a plain rank that serves one request at a time.
Answers AnswersAlone(const auto& config, int requests, const auto& request) {
  Answers answers;
  Rank plain(Kind::kCpu, config, 128);
  plain.Join();
  for (int id = 0; id < requests; ++id) {
    plain.Submit(request(id));
    plain.Serve([&](const control::StepReport& report) { Record(report, answers); });
  }
  return answers;
}

TEST_P(OverlapEqualityTest, GivesWhatThePlainOrderGivesEachRequestAlone) {
  constexpr int kRequests = 40;
  const auto [kind, model] = GetParam();
  const auto [config, depth] = model;
  Answers expected = AnswersAlone(config, kRequests, VariedRequest);

  Rank rank(kind, config, 128, depth);
  std::minstd_rand random(1);
  int broken = 0;
  rank.script.breaks = [&] { return random() % 80 == 0 && ++broken > 0; };
  rank.script.peer_needs_commit = [&] { return random() % 10 == 0; };
  rank.Join();
  Answers found;
  std::vector<uint64_t> aborted;
  int submitted = 0;
  int preemptions = 0;
  int stopped = 0;
  int drafted = 0;
  int accepted = 0;
  const auto read = [&](const control::StepReport& report) {
    Record(report, found);
    preemptions += report.preemptions();
    stopped += std::ranges::count(report.progress(), v1::FINISH_REASON_STOP,
                                  &control::Progress::finish_reason);
    for (const control::Progress& progress : report.progress()) {
      drafted += progress.drafted();
      accepted += progress.accepted();
    }
    if (submitted < kRequests && random() % (depth > 0 ? 6 : 20) == 0)
      rank.Submit(VariedRequest(submitted++));
    if (report.progress_size() > 0 && random() % 60 == 0) {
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
  EXPECT_GT(rank.steps_ahead, 100);
  if (depth > 0) {
    EXPECT_GT(accepted, 100);
    EXPECT_GT(drafted - accepted, 100);
  }
}

// Each turn of a conversation adds to the one before.
control::Submit Turn(int conversation, int turn, int id) {
  control::Submit submit = Request(id, 4 + id % 5);
  submit.clear_tokens();
  std::minstd_rand text(1 + conversation);
  while (submit.tokens_size() < 30 + 17 * turn + conversation)
    submit.add_tokens(static_cast<int32_t>(text() % 7));
  submit.set_prompt_length(submit.tokens_size());
  return submit;
}

TEST_P(OverlapEqualityTest, PagesFromTheHostChangeNothing) {
  constexpr int kConversations = 8;
  constexpr int kRequests = 4 * kConversations;
  const auto [kind, model] = GetParam();
  const auto [config, depth] = model;
  const auto request = [](int id) { return Turn(id % kConversations, id / kConversations, id); };
  Answers expected = AnswersAlone(config, kRequests, request);

  Rank rank(kind, config, 192, depth, 32, /*host_tier_bytes=*/64 << 20);
  std::minstd_rand random(1);
  rank.script.breaks = [&] { return random() % 60 == 0; };
  rank.script.peer_needs_commit = [&] { return random() % 5 == 0; };
  rank.Join();
  Answers found;
  int submitted = 0;
  int fetched = 0;
  const auto read = [&](const control::StepReport& report) {
    Record(report, found);
    for (const control::Progress& progress : report.progress())
      fetched += progress.fetched_tokens();
    const int open = report.load().running() + report.load().waiting();
    if (submitted < kRequests && open < 3 && random() % 3 == 0) rank.Submit(request(submitted++));
  };
  while (submitted < kRequests) {
    rank.Submit(request(submitted++));
    rank.Serve(read);
  }
  EXPECT_EQ(found, expected);
  EXPECT_GT(fetched, 300);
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
    return rank.RunPlan(plan, exchange).sampled_scores.at(1).logprob;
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
    const PassResult result = rank_.RunPlan(plan, exchange);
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
    // What describes the rows has no activations.
    kernels::Arena plan = kernels::Arena::Counter();
    EXPECT_TRUE(IsOk(PlanSender::TakeBuffers(4096, plan).status()));
    const Workspace space =
        Workspace::Allocate(layers, {4096, 8, type}, kernels::Arena::Counter()).value();
    // The residual is float32 with either.
    const Residual& residual = space.residual;
    return space.memory.bytes() - plan.bytes() - 4096 * sizeof(kernels::SamplingRow) -
           4096 * sizeof(float) * (residual.rows.width + residual.streams.width);
  };
  // Indices and the router's logits stay as wide as they were.
  EXPECT_GT(bytes(Encoding::kBfloat16), bytes(Encoding::kFloat32) / 2);
  EXPECT_LT(bytes(Encoding::kBfloat16), bytes(Encoding::kFloat32) * 2 / 3);
}

}  // namespace
}  // namespace conclave::worker
