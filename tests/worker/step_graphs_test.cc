#include "worker/runner/step_graphs.h"

#include <array>
#include <string>

#include "kernels/dry_run.h"
#include "tests/status_expectations.h"
#include "worker/exchange/row_exchange.h"

namespace conclave::worker {
namespace {

// Writes a letter for each step that reaches the device: e if run eagerly, r if replayed.
class RecordingBackend final : public Backend {
 public:
  kernels::Device& device() override { return kernels::DryDevice(); }
  const Traits& traits() const override { return traits_; }
  absl::Status Verify(const checkpoint::Checkpoint& /*checkpoint*/,
                      const kernels::SelfCheckShapes& /*shapes*/) override {
    return {};
  }
  absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& /*setup*/) override {
    return Unimplemented("unused");
  }

  absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& /*queue_work*/) override {
    ++recordings;
    return [this] { steps += 'r'; };
  }

  std::string steps;
  int recordings = 0;

 private:
  Traits traits_{.max_recorded_rows = 64};
};

class StepGraphsTest : public testing::Test {
 protected:
  // Returns the padded size.
  int Step(StepGraphs& graphs, int own_tokens, int peer_tokens, Pass pass = Pass::kModel) {
    const std::array<StepHeader, 2> headers = {
        {{.token_count = own_tokens}, {.token_count = peer_tokens}}};
    const int padded = graphs.BeginStep(headers);
    EXPECT_TRUE(IsOk(graphs.Queue(pass, [&] {
      backend.steps += 'e';
      return absl::OkStatus();
    })));
    return padded;
  }

  RecordingBackend backend;
  std::unique_ptr<ExpertExchange> exchange = MakeLocalExchange();
};

TEST_F(StepGraphsTest, ASizeRunsOnceAndIsThenReplayedWhicheverRankHasTheTokens) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(Step(graphs, 3, 0), 4);
  EXPECT_EQ(Step(graphs, 0, 4), 4);
  EXPECT_EQ(Step(graphs, 1, 17), 32);
  EXPECT_EQ(Step(graphs, 3, 3), 4);
  EXPECT_EQ(backend.steps, "erer");
  EXPECT_EQ(backend.recordings, 1);
}

TEST_F(StepGraphsTest, EachPassHasRecordingsOfItsOwn) {
  StepGraphs graphs(backend, *exchange, 100);
  for (int step = 0; step < 2; ++step) {
    for (const Pass pass : {Pass::kModel, Pass::kFirstDraft, Pass::kLaterDraft}) {
      Step(graphs, 1, 0, pass);
    }
  }
  EXPECT_EQ(backend.steps, "eeerrr");
  EXPECT_EQ(backend.recordings, 3);
}

TEST_F(StepGraphsTest, TheHeadIsRecordedByItsOwnNumberOfDraws) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(graphs.PadDraws(0), 0);
  EXPECT_EQ(graphs.PadDraws(65), 0);
  for (const int draws : {3, 4, 5, 3}) {
    EXPECT_EQ(Step(graphs, 90, 0), 0);
    EXPECT_TRUE(IsOk(
        graphs.QueueHead(Pass::kModel, graphs.PadDraws(draws), [&] { backend.steps += 'h'; })));
  }
  EXPECT_EQ(backend.steps, "ehereher");
}

TEST_F(StepGraphsTest, LargeStepsAreNeitherPaddedNorRecorded) {
  StepGraphs graphs(backend, *exchange, 100);
  EXPECT_EQ(Step(graphs, 1, 65), 0);
  EXPECT_EQ(Step(graphs, 1, 65), 0);
  EXPECT_EQ(backend.steps, "ee");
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
  EXPECT_EQ(backend.steps, "ee");
}

}  // namespace
}  // namespace conclave::worker
