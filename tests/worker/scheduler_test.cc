// The scheduler and the cache, against a model that is only a hash. Each layer writes a row's state
// to a cell and then mixes in every cell that the row can see, so one wrong page changes the
// output. With an MTP block the last pool is the block's, and the drafts are checked too.

#include "worker/scheduler/scheduler.h"

#include <algorithm>
#include <map>
#include <optional>
#include <random>
#include <tuple>

#include <gtest/gtest.h>

#include "worker/plan/verifier.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {
namespace {

constexpr int kVocabulary = 50;
constexpr int kStopToken = 0;
constexpr int kMaxLength = 48;

uint64_t Mix(uint64_t state, uint64_t value) {
  state = (state + value + 1) * 0x9E3779B97F4A7C15U;
  return state ^ state >> 29;
}

// Nearly always one of two tokens, so that half of all drafts are right.
int32_t Draw(uint64_t state, uint64_t seed) {
  const auto token = static_cast<int32_t>(Mix(state, seed) % kVocabulary);
  return token == kStopToken ? token : 1 + token % 2;
}
float Score(uint64_t state, int32_t token) { return static_cast<float>(Mix(state, token) % 9973); }

// `cell(pool, position)` is where the sequence keeps that position. The block takes an `earlier`
// state, and the model does not.
template <typename Cell>
uint64_t Forward(const CacheLayout& layout, int32_t token, int position, Cell cell,
                 std::optional<uint64_t> earlier = std::nullopt) {
  uint64_t state = Mix(Mix(token, position), earlier.value_or(0));
  const int main_pools = static_cast<int>(layout.pools.size()) - layout.lookahead;
  for (int pool = earlier ? main_pools : 0; pool < main_pools + (earlier ? 1 : 0); ++pool) {
    cell(pool, position) = state;
    const int window = layout.pools[pool].window;
    for (int seen = window > 0 ? std::max(0, position - window + 1) : 0; seen <= position; ++seen) {
      state = Mix(state, cell(pool, seen));
    }
  }
  return state;
}

struct Output {
  std::vector<int32_t> tokens;
  std::vector<float> scores;  // the prompt's, then those of `tokens`, where asked for
  v1::FinishReason finish_reason = v1::FINISH_REASON_UNSPECIFIED;
};

// With no pages and no scheduler.
Output RunAlone(const CacheLayout& layout, const control::Submit& submit) {
  const control::Decoding& decoding = submit.decoding();
  std::vector cells(layout.pools.size(), std::vector<uint64_t>(kMaxLength));
  std::vector tokens(submit.tokens().begin(), submit.tokens().end());
  Output output;
  for (int position = 0; output.finish_reason == v1::FINISH_REASON_UNSPECIFIED; ++position) {
    const uint64_t state = Forward(layout, tokens[position], position,
                                   [&](int pool, int at) -> uint64_t& { return cells[pool][at]; });
    if (position + 1 < submit.prompt_length()) {
      if (decoding.has_prompt_logprobs())
        output.scores.push_back(Score(state, tokens[position + 1]));
      continue;
    }
    const int32_t token = tokens.emplace_back(Draw(state, decoding.seed() + position + 1));
    output.tokens.push_back(token);
    if (decoding.has_logprobs()) output.scores.push_back(Score(state, token));
    if (std::ssize(output.tokens) == decoding.max_tokens()) {
      output.finish_reason = v1::FINISH_REASON_LENGTH;
    }
    if (token == kStopToken) output.finish_reason = v1::FINISH_REASON_STOP;
  }
  return output;
}

// What the block drafts after `tokens`, likewise.
std::vector<int32_t> DraftAlone(const CacheLayout& layout, std::vector<int32_t> tokens,
                                uint64_t seed, int count) {
  std::vector cells(layout.pools.size(), std::vector<uint64_t>(kMaxLength));
  const auto cell = [&](int pool, int at) -> uint64_t& { return cells[pool][at]; };
  const auto known = static_cast<int>(tokens.size());
  uint64_t state = 0;
  for (int position = 0; position + 2 < known + count; ++position) {
    if (position + 1 < known) state = Forward(layout, tokens[position], position, cell);
    state = Forward(layout, tokens[position + 1], position, cell, state);
    if (position + 2 >= known) tokens.push_back(Draw(state, seed + position + 2));
  }
  return {tokens.begin() + known, tokens.end()};
}

class PagedRunner {
 public:
  explicit PagedRunner(const CacheLayout& layout) : layout_(layout) {
    for (const PoolLayout& pool : layout.pools) {
      pages_.emplace_back(pool.pages, std::vector<uint64_t>(layout.block_tokens));
    }
  }

  StepResult Run(const StepPlan& plan) {
    RunLayers(plan);
    return RunHead(plan);
  }

  void RunLayers(const StepPlan& plan) {
    if (plan.pass == Pass::kModel) page_tables_ = plan.page_tables;
    std::vector<uint64_t> states;
    for (const kernels::SequenceRows& rows : plan.sequences) {
      const auto cell = [&](int pool, int position) -> uint64_t& {
        const int page = page_tables_[pool].at(rows.table_offset + position / block_tokens());
        return pages_[pool].at(page)[position % block_tokens()];
      };
      for (int row = 0; row < rows.row_count; ++row) {
        std::optional<uint64_t> earlier;
        if (plan.pass != Pass::kModel) earlier = states_.at(plan.state_rows.at(states.size()));
        states.push_back(Forward(layout_, plan.tokens[rows.first_row + row],
                                 rows.first_position + row, cell, earlier));
      }
    }
    states_ = states;
  }

  StepResult RunHead(const StepPlan& plan) const {
    StepResult result;
    for (size_t index = 0; index < plan.sampled.rows.size(); ++index) {
      const kernels::SamplingRow& draw = plan.sampling[index];
      result.sampled_tokens.push_back(
          Draw(states_.at(plan.sampled.rows[index]), draw.seed + draw.position));
    }
    result.sampled_scores = ScoreRows(states_, plan.sampled, result.sampled_tokens);
    result.prompt_scores = ScoreRows(states_, plan.prompt, plan.prompt_targets);
    return result;
  }

 private:
  int block_tokens() const { return layout_.block_tokens; }

  static std::vector<kernels::TokenScore> ScoreRows(const std::vector<uint64_t>& states,
                                                    const LogitRows& rows,
                                                    const std::vector<int32_t>& tokens) {
    std::vector<kernels::TokenScore> scores;
    for (size_t index = 0; index < tokens.size(); ++index) {
      const float score = Score(states.at(rows.rows[index]), tokens[index]);
      scores.insert(scores.end(), 1 + rows.top, {.token = tokens[index], .logprob = score});
    }
    return scores;
  }

  CacheLayout layout_;
  std::vector<std::vector<std::vector<uint64_t>>> pages_;  // by pool, page and position
  std::vector<std::vector<int32_t>> page_tables_;
  std::vector<uint64_t> states_;  // of the latest pass
};

// So that the test can tell that it reached the hard cases.
struct Coverage {
  int finished = 0;
  int aborted = 0;
  int preemptions = 0;
  int prefix_hit_tokens = 0;
  int accepted = 0;
  int rejected = 0;
  int steps_ahead = 0;
  int stopped_ahead = 0;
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
                .draft_room = DraftRoom(speculation_),
                .scheduling = RandomScheduling(),
                .long_prompt_tokens = Between(1, 20)},
        layout_(RandomLayout(windows)),
        runner_(layout_),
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
    EXPECT_EQ(load_.running() + load_.waiting(), 0);
    EXPECT_EQ(load_.cache_usage(), 0);
  }

 private:
  struct Open {
    control::Submit submit;
    Output output;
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
      submit.add_tokens(position < shared ? Draw(text, position / 2) : Between(0, kVocabulary - 1));
    }
    control::Decoding& decoding = *submit.mutable_decoding();
    decoding.set_seed(Between(0, 1));
    decoding.set_repetition_penalty(1);
    decoding.set_max_tokens(Between(1, kMaxLength - submit.prompt_length()));
    decoding.add_stop_tokens(kStopToken);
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

  // Other ranks' load may change the depth from one step to the next.
  Drafts Draft(const StepPlan& plan, const StepResult& result) {
    const int depth = Between(0, speculation_.depth());
    int passes = 0;
    const PassRunner run = [&](const StepPlan& pass, StepResult& drawn) {
      const auto drafting = std::ranges::count_if(plan.draws, &SequenceDraws::may_draft);
      EXPECT_EQ(std::ssize(pass.tokens), passes++ == 0 ? std::ssize(plan.tokens) : drafting);
      drawn = runner_.Run(pass);
      return absl::OkStatus();
    };
    Drafts drafts =
        MakeDrafts(speculation_, depth, {plan, result, scheduler_.planned()}, run).value();
    EXPECT_EQ(passes, has_block() ? std::max(depth, 1) : 0);
    for (size_t index = 0; has_block() && index < drafts.size(); ++index) {
      const SequenceDraws& draws = plan.draws[index];
      EXPECT_EQ(std::ssize(drafts[index]), draws.may_draft ? depth : 0);
      ExpectAsAlone(*scheduler_.planned()[index], VerifiedTokens(draws, plan, result),
                    drafts[index]);
    }
    return drafts;
  }

  void ExpectAsAlone(const Sequence& sequence, std::span<const int32_t> verified,
                     std::vector<int32_t> drafts) const {
    std::vector tokens(sequence.tokens().begin(), sequence.tokens().end());
    tokens.insert(tokens.end(), verified.begin(), verified.end());
    drafts.resize(std::min(drafts.size(), sequence.max_length() - tokens.size()));
    if (drafts.empty()) return;
    EXPECT_EQ(drafts, DraftAlone(layout_, tokens, sequence.decoding().seed(),
                                 static_cast<int>(drafts.size())));
  }

  void Step() {
    scheduler_.LimitPrefill(Between(0, 3) == 0 ? PrefillWork(0, Between(0, 20)) : kUnlimitedWork);
    const StepPlan& plan = scheduler_.Plan();
    EXPECT_EQ(plan.empty(), open_.empty()) << "a rank with an empty plan goes to sleep";
    EXPECT_LE(std::ssize(plan.tokens), limits_.max_step_tokens);
    EXPECT_LE(std::ssize(plan.sequences), limits_.max_sequences);
    StepResult result = runner_.Run(plan);
    while (const StepPlan* next = MaybeNextStep(result)) {
      // The next step's layers run before the commit, or after it, and its head always after.
      const bool overlaps = Between(0, 1) == 0;
      if (overlaps) runner_.RunLayers(*next);
      scheduler_.Commit(result);
      Report();
      if (!overlaps) runner_.RunLayers(plan);
      result = runner_.RunHead(plan);
      ++coverage_.steps_ahead;
    }
    const Drafts drafts = Draft(plan, result);
    // An epoch can end after a step has written its pages.
    if (Between(0, 7) > 0) scheduler_.Commit(result, drafts);
    Report();
  }

  const StepPlan* MaybeNextStep(const StepResult& result) {
    if (speculation_.method() != control::Speculation::METHOD_NONE) return nullptr;
    const StepPlan* next = scheduler_.PlanAhead();
    if (next == nullptr || Between(0, 3) == 0) return nullptr;
    if (scheduler_.ResolveAhead(result)) return next;
    ++coverage_.stopped_ahead;
    return nullptr;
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

    const Output expected = RunAlone(layout_, submit);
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
  PagedRunner runner_;
  Scheduler scheduler_;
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
  if (method == control::Speculation::METHOD_NONE) {
    EXPECT_GT(coverage.steps_ahead, 1000);
    EXPECT_GT(coverage.stopped_ahead, 20);
    return;
  }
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
