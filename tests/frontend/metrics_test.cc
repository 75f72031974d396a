#include <gtest/gtest.h>

#include "frontend/metrics/activity_log.h"
#include "frontend/metrics/vllm_buckets.h"

namespace conclave::frontend {
namespace {

ActivityLog::Time At(int seconds) { return ActivityLog::Time(std::chrono::seconds(seconds)); }

TEST(ActivityLog, GivesTheRatesOfEachPeriod) {
  ActivityLog log(At(0));
  Activity activity{.computed_prompt_tokens = 500, .generated_tokens = 25, .running = 2};
  EXPECT_EQ(log.NextLine(activity, At(10)),
            "Avg prompt throughput: 50.0 tokens/s, Avg generation throughput: 2.5 tokens/s, "
            "Running: 2 reqs, Waiting: 0 reqs, Finished: 0 reqs, KV cache usage: 0.0%");
  activity = {.computed_prompt_tokens = 600,
              .generated_tokens = 425,
              .finished = 3,
              .preemptions = 1,
              .prefix_queries = 400,
              .prefix_hits = 300,
              .drafted_tokens = 10,
              .accepted_drafts = 6,
              .shed = 7,
              .running = 1,
              .waiting = 4,
              .cache_usage = 0.125};
  EXPECT_EQ(
      log.NextLine(activity, At(30)),
      "Avg prompt throughput: 5.0 tokens/s, Avg generation throughput: 20.0 tokens/s, "
      "Running: 1 reqs, Waiting: 4 reqs, Finished: 3 reqs, Shed: 7 reqs, Preemptions: 1, "
      "KV cache usage: 12.5%, Prefix cache hit rate: 75.0%, Avg Draft acceptance rate: 60.0%");
}

TEST(ActivityLog, FallsSilentAfterOneIdleLine) {
  ActivityLog log(At(0));
  EXPECT_FALSE(log.NextLine({}, At(10)));
  const Activity done{.generated_tokens = 5, .finished = 1};
  EXPECT_TRUE(log.NextLine(done, At(20)));
  EXPECT_TRUE(log.NextLine(done, At(30)));
  EXPECT_FALSE(log.NextLine(done, At(40)));
}

TEST(ActivityLog, GoesOnWhileRequestsStandStill) {
  ActivityLog log(At(0));
  for (int seconds = 10; seconds <= 40; seconds += 10) {
    EXPECT_TRUE(log.NextLine({.waiting = 1}, At(seconds)));
  }
}

TEST(VllmBuckets, AreSpelledAsInPython) {
  EXPECT_EQ(WithVllmSpelling(R"(a{m="x,le=",le="1"} 2 {,le="0.07000000000000001"} {,le="1e+05"} )"
                             R"({,le="2000000"} {,le="+Inf"} {m=",le=\"3\""})"),
            R"(a{m="x,le=",le="1.0"} 2 {,le="0.07"} {,le="100000.0"} )"
            R"({,le="2e+06"} {,le="+Inf"} {m=",le=\"3\""})");
}

}  // namespace
}  // namespace conclave::frontend
