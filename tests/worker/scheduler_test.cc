// The scheduler, the cache and the slots, against a model that is only a hash.

#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <tuple>

#include <gtest/gtest.h>

#include "tests/worker/hashed_model.h"
#include "worker/plan/verifier.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {
namespace {

using hashed::kMaxLength;

// So that the test can tell that it reached the hard cases.
struct Coverage {
  int finished = 0;
  int aborted = 0;
  int preemptions = 0;
  int prefix_hit_tokens = 0;
  int accepted = 0;
  int rejected = 0;
  int steps_ahead = 0;
  int ended_ahead = 0;    // sequences that had rows in a step after their last
  int refused_ahead = 0;  // for the sake of a preemption
};

using Method = control::Speculation::Method;

// One random rank, under random traffic.
class Simulation {
 public:
  Simulation(int seed, const std::vector<int>& windows, Method method, Coverage& coverage)
      : random_(seed),
        speculation_(RandomSpeculation(method)),
        limits_{.max_sequences = Between(1, 8),
                .max_step_tokens = Between(1, 30),
                .draft_room = DraftRoom(speculation_, {}),
                .scheduling = RandomScheduling(),
                .long_prompt_tokens = Between(1, 20)},
        layout_(RandomLayout(windows)),
        runner_(layout_, limits_.max_sequences, limits_.max_step_tokens),
        scheduler_(CacheManager(layout_, /*prefix_caching=*/Between(0, 4) > 0), limits_),
        coverage_(coverage) {}

  void Run() {
    for (int step = 0; (submitted_ < 25 || !open_.empty()) && !testing::Test::HasFailure();
         ++step) {
      ASSERT_LT(step, 10000) << "the scheduler makes no progress";
      while (submitted_ < 25 && Between(0, 3) == 0) Submit();
      if (!open_.empty() && Between(0, 40) == 0) AbortOne();
      Step();
    }
    Report();
    EXPECT_EQ(load_.running() + load_.waiting(), 0);
    EXPECT_EQ(load_.cache_usage(), 0);
  }

 private:
  struct Open {
    control::Submit submit;
    hashed::Output output;
  };
  struct Running {
    const StepPlan* plan = nullptr;
    int depth = 0;
    std::vector<PassResult> passes;
  };

  int Between(int lowest, int highest) {
    return lowest + static_cast<int>(random_() % (highest - lowest + 1));
  }

  bool has_block() const { return speculation_.method() == control::Speculation::METHOD_MTP; }

  control::Speculation RandomSpeculation(Method method) {
    control::Speculation speculation;
    speculation.set_method(method);
    speculation.set_depth(method == control::Speculation::METHOD_NONE ? 0 : Between(1, 4));
    speculation.set_shortest_ngram(1);
    speculation.set_longest_ngram(3);
    return speculation;
  }

  control::Scheduling RandomScheduling() {
    control::Scheduling scheduling;
    scheduling.set_policy(static_cast<control::Scheduling::Policy>(Between(0, 2)));
    const auto often_none = [&](int most) { return Between(0, 3) == 0 ? Between(1, most) : 0; };
    scheduling.set_long_prefill_token_threshold(often_none(10));
    scheduling.set_max_num_partial_prefills(often_none(3));
    scheduling.set_max_long_partial_prefills(often_none(2));
    return scheduling;
  }

  // At its tightest, the cache holds exactly one sequence of the greatest length.
  CacheLayout RandomLayout(const std::vector<int>& windows) {
    CacheLayout layout{.block_tokens = Between(1, 4) * 2};
    for (const int window : windows) layout.pools.push_back({.window = window});
    if (has_block()) {
      layout.lookahead = 1;
      layout.pools.push_back({.window = windows.back()});
    }
    layout.Resize(int64_t{kMaxLength} * Between(1, 3), limits_.max_sequences,
                  limits_.max_step_tokens);
    return layout;
  }

  void Submit() {
    control::Submit submit;
    submit.mutable_id()->set_request(++submitted_);
    if (Between(0, 1) == 0) {
      ++call_;
      priority_ = Between(-1, 1);
    }
    submit.set_call(call_);
    submit.set_priority(priority_);
    submit.set_prompt_length(Between(1, kMaxLength - 8));
    // Prompts start as one of two texts, and then go their own way.
    const int text = Between(0, 1);
    const int shared = Between(0, kMaxLength);
    for (int position = 0; position < submit.prompt_length(); ++position) {
      submit.add_tokens(position < shared ? hashed::Draw(text, position / 2)
                                          : Between(0, hashed::kVocabulary - 1));
    }
    control::Decoding& decoding = *submit.mutable_decoding();
    decoding.set_seed(Between(0, 1));
    decoding.set_repetition_penalty(1);
    decoding.set_max_tokens(Between(1, kMaxLength - submit.prompt_length()));
    decoding.add_stop_tokens(hashed::kStopToken);
    decoding.set_frequency_penalty(static_cast<float>(Between(0, 1)));
    if (Between(0, 1) == 0) decoding.set_logprobs(Between(0, 3));
    if (Between(0, 3) == 0) decoding.set_prompt_logprobs(Between(0, 3));
    scheduler_.Add(submit);
    open_[submitted_] = {.submit = submit};
  }

  void AbortOne() {
    const auto victim = std::next(open_.begin(), Between(0, static_cast<int>(open_.size()) - 1));
    scheduler_.Abort(victim->second.submit.id());
    open_.erase(victim);
    ++coverage_.aborted;
  }

  void Step() {
    scheduler_.LimitPrefill(Between(0, 3) == 0 ? PrefillWork(0, Between(0, 20)) : kUnlimitedWork);
    if (!running_) {
      const StepPlan& plan = scheduler_.Plan();
      EXPECT_EQ(plan.empty(), open_.empty()) << "a rank with an empty plan goes to sleep";
      if (!plan.empty()) running_ = Start(plan);
      return Report();
    }
    const bool runs_ahead =
        speculation_.method() != control::Speculation::METHOD_NGRAM && Between(0, 5) > 0;
    const StepPlan* plan = runs_ahead ? scheduler_.PlanAhead(running_->depth) : nullptr;
    if (runs_ahead && plan == nullptr) ++coverage_.refused_ahead;
    std::optional<Running> next;
    if (plan != nullptr && !plan->empty()) {
      next = Start(*plan);
      ++coverage_.steps_ahead;
    }
    // An epoch can end after the steps have written their pages.
    if (Between(0, 11) == 0) {
      next.reset();
      runner_.SpoilSlots();
    } else {
      Finish(*running_);
    }
    running_ = std::move(next);
    Report();
  }

  Running Start(const StepPlan& plan) {
    EXPECT_LE(std::ssize(plan.tokens), limits_.max_step_tokens);
    EXPECT_LE(std::ssize(plan.sequences), limits_.max_sequences);
    // Other ranks' load may change the depth from one step to the next.
    const int depth = Between(0, speculation_.depth());
    return {&plan, depth, runner_.Run(plan, depth)};
  }

  void Finish(const Running& step) {
    const std::vector<const Sequence*> sequences = scheduler_.planned();
    coverage_.ended_ahead += std::ranges::count(sequences, nullptr);
    const Drafts drafts =
        MakeDrafts(speculation_, step.depth, {*step.plan, step.passes, sequences});
    for (size_t index = 0; has_block() && index < drafts.size(); ++index) {
      if (sequences[index] == nullptr) continue;
      const kernels::PlannedSequence& planned = step.plan->sequences[index];
      EXPECT_EQ(std::ssize(drafts[index]), planned.chain != kernels::kNoIndex ? step.depth : 0);
      ExpectAsAlone(*sequences[index],
                    VerifiedTokens(planned, sequences[index]->drafts, step.passes.front()),
                    drafts[index]);
    }
    scheduler_.Commit(step.passes.front(), drafts);
  }

  void ExpectAsAlone(const Sequence& sequence, std::span<const int32_t> verified,
                     std::vector<int32_t> drafts) const {
    std::vector tokens(sequence.tokens().begin(), sequence.tokens().end());
    tokens.insert(tokens.end(), verified.begin(), verified.end());
    drafts.resize(std::min(drafts.size(), sequence.max_length() - tokens.size()));
    if (drafts.empty()) return;
    EXPECT_EQ(drafts, hashed::DraftAlone(layout_, open_.at(sequence.id().request()).submit, tokens,
                                         static_cast<int>(drafts.size())));
  }

  void Report() {
    const std::optional<control::StepReport> report = scheduler_.TakeReport();
    if (!report) return;
    for (const control::Progress& progress : report->progress()) Record(progress);
    load_ = report->load();
    coverage_.preemptions += report->preemptions();
    coverage_.prefix_hit_tokens += report->prefix_hit_tokens();
  }

  void Record(const control::Progress& progress) {
    auto& [submit, output] = open_.at(progress.id().request());
    EXPECT_EQ(progress.position(), submit.prompt_length() + std::ssize(output.tokens));
    coverage_.accepted += progress.accepted();
    coverage_.rejected += progress.drafted() - progress.accepted();
    output.tokens.insert(output.tokens.end(), progress.tokens().begin(), progress.tokens().end());
    for (const auto* list : {&progress.prompt_logprobs(), &progress.logprobs()}) {
      for (const v1::TokenLogprobs& scores : *list)
        output.scores.push_back(scores.actual().logprob());
    }
    if (progress.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) return;

    const hashed::Output expected = hashed::RunAlone(layout_, submit);
    EXPECT_EQ(output.tokens, expected.tokens);
    EXPECT_EQ(output.scores, expected.scores);
    EXPECT_EQ(progress.finish_reason(), expected.finish_reason);
    open_.erase(progress.id().request());
    ++coverage_.finished;
  }

  std::mt19937 random_;
  control::Speculation speculation_;
  SchedulerLimits limits_;
  CacheLayout layout_;
  hashed::PagedRunner runner_;
  Scheduler scheduler_;
  std::optional<Running> running_;
  Coverage& coverage_;
  uint64_t submitted_ = 0;
  uint64_t call_ = 0;
  int priority_ = 0;
  std::map<uint64_t, Open> open_;
  control::Load load_;
};

// The parameter has each pool's window, and how to draft.
class SchedulerTest : public testing::TestWithParam<std::tuple<std::vector<int>, Method>> {};

INSTANTIATE_TEST_SUITE_P(Pools, SchedulerTest,
                         testing::Combine(testing::Values(std::vector{0}, std::vector{9},
                                                          std::vector{5, 0}, std::vector{0, 1, 16}),
                                          testing::Values(control::Speculation::METHOD_NONE,
                                                          control::Speculation::METHOD_MTP,
                                                          control::Speculation::METHOD_NGRAM)));

TEST_P(SchedulerTest, EverySequenceGetsWhatItWouldAlone) {
  const auto& [windows, method] = GetParam();
  Coverage coverage;
  for (int seed = 0; seed < 150 && !HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Simulation(seed, windows, method, coverage).Run();
  }
  EXPECT_GT(coverage.finished, 1000);
  EXPECT_GT(coverage.aborted, 100);
  EXPECT_GT(coverage.preemptions, 50);
  EXPECT_GT(coverage.prefix_hit_tokens, 100);
  if (method != control::Speculation::METHOD_NGRAM) {
    EXPECT_GT(coverage.steps_ahead, 10000);
    EXPECT_GT(coverage.ended_ahead, 300);
    EXPECT_GT(coverage.refused_ahead, 50);
  }
  if (method == control::Speculation::METHOD_NONE) return;
  EXPECT_GT(coverage.accepted, 1000);
  EXPECT_GT(coverage.rejected, 1000);
}

TEST(SchedulerQueueTest, AResumedRequestGoesAheadOfNewerOnes) {
  Scheduler scheduler(CacheManager({.block_tokens = 2, .pools = {{.pages = 8}}}, false),
                      {.max_sequences = 4, .max_step_tokens = 4});
  for (const int request : {5, 7, 2, 6}) {
    control::Submit submit;
    submit.mutable_id()->set_request(request);
    submit.add_tokens(request);
    submit.set_prompt_length(1);
    submit.mutable_decoding()->set_max_tokens(1);
    scheduler.Add(submit);
  }
  EXPECT_EQ(scheduler.Plan().tokens, (std::vector{2, 5, 6, 7}));
}

TEST(CacheManagerTest, EvictsTheEndOfTheLeastRecentlyUsedPrefixFirst) {
  CacheManager cache({.block_tokens = 2, .pools = {{.pages = 4}}}, /*prefix_caching=*/true);
  const auto cached_tokens = [&](const std::vector<int32_t>& tokens) {
    CacheLease lease;
    cache.ClaimPrefix(tokens, lease);
    const int cached = lease.computed;
    EXPECT_TRUE(cache.Reserve(static_cast<int>(tokens.size()), lease));
    cache.Commit(tokens, lease);
    cache.Release(lease);
    return cached;
  };
  EXPECT_EQ(cached_tokens({1, 2, 3, 4}), 0);
  EXPECT_EQ(cached_tokens({3, 4, 1, 2}), 0) << "the same blocks after another prefix";
  EXPECT_EQ(cached_tokens({1, 2, 3, 4}), 4);
  EXPECT_EQ(cached_tokens({5, 6}), 0);
  EXPECT_EQ(cached_tokens({3, 4, 1, 2}), 2);
}

}  // namespace
}  // namespace conclave::worker
