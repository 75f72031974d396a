#include "worker/runner/step_graphs.h"

#include <array>

#include "tests/status_expectations.h"
#include "tests/worker/scripted_rank.h"
#include "worker/exchange/row_exchange.h"

namespace conclave::worker {
namespace {

// The layers write l and the head h, after an r if they are replayed.
class StepGraphsTest : public testing::Test {
 protected:
  // Returns the padded size.
  int Step(StepGraphs& graphs, int own_tokens, int peer_tokens, Pass pass = Pass::kModel) {
    const std::array<StepHeader, 2> headers = {
        {{.token_count = own_tokens}, {.token_count = peer_tokens}}};
    const int padded = graphs.BeginStep(headers);
    EXPECT_TRUE(IsOk(graphs.Queue(pass, [&] {
      script.events += "l ";
      return absl::OkStatus();
    })));
    return padded;
  }

  scripted::Script script;
  scripted::GpuLikeBackend backend{/*max_recorded_rows=*/64, script};
  std::unique_ptr<ExpertExchange> exchange = MakeLocalExchange();
};

TEST_F(StepGraphsTest, ASizeRunsOnceAndIsThenReplayedWhicheverRankHasTheTokens) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(Step(graphs, 3, 0), 4);
  EXPECT_EQ(Step(graphs, 0, 4), 4);
  EXPECT_EQ(Step(graphs, 1, 17), 32);
  EXPECT_EQ(Step(graphs, 3, 3), 4);
  EXPECT_EQ(script.events, "l rl l rl ");
  EXPECT_EQ(script.recordings, 1);
}

TEST_F(StepGraphsTest, EachPassHasRecordingsOfItsOwn) {
  StepGraphs graphs(backend, *exchange, 100);
  for (int step = 0; step < 2; ++step) {
    for (const Pass pass : {Pass::kModel, Pass::kFirstDraft, Pass::kLaterDraft}) {
      Step(graphs, 1, 0, pass);
    }
  }
  EXPECT_EQ(script.events, "l l l rl rl rl ");
  EXPECT_EQ(script.recordings, 3);
}

TEST_F(StepGraphsTest, TheHeadIsRecordedByItsOwnNumberOfDraws) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(graphs.PadDraws(0), 0);
  EXPECT_EQ(graphs.PadDraws(65), 0);
  for (const int draws : {3, 4, 5, 3}) {
    EXPECT_EQ(Step(graphs, 90, 0), 0);
    EXPECT_TRUE(
        IsOk(graphs.QueueHead(/*kind=*/0, graphs.PadDraws(draws), [&] { script.events += "h "; })));
  }
  EXPECT_EQ(script.events, "l h l rh l h l rh ");
}

TEST_F(StepGraphsTest, LargeStepsAreNeitherPaddedNorRecorded) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(Step(graphs, 1, 65), 0);
  EXPECT_EQ(Step(graphs, 1, 65), 0);
  EXPECT_EQ(script.events, "l l ");
}

TEST_F(StepGraphsTest, PaddingStaysWithinTheLargestStep) {
  StepGraphs graphs(backend, *exchange, 37);
  EXPECT_EQ(Step(graphs, 33, 0), 37);
}

TEST_F(StepGraphsTest, AnExchangeThatWaitsForTheDeviceIsNeverRecorded) {
  const std::unique_ptr<Communicator> solo = MakeSoloCommunicator();
  const std::unique_ptr<ExpertExchange> waiting = MakeHostExchange(*solo, {});
  StepGraphs graphs(backend, *waiting, 100);
  EXPECT_EQ(Step(graphs, 1, 1), 0);
  EXPECT_EQ(Step(graphs, 1, 1), 0);
  EXPECT_EQ(script.events, "l l ");
}

}  // namespace
}  // namespace conclave::worker
