#include <string>

#include "frontend/requests/request_table.h"
#include "tests/coordinator/fake_cluster.h"
#include "tests/frontend/byte_tokenizer.h"
#include "tests/status_expectations.h"

namespace conclave::coordinator {
namespace {

using std::chrono::seconds;

constexpr int kPromptLength = 2;
constexpr std::string_view kEnoughToClear = "abcdefgh";

std::unique_ptr<frontend::Generation> MakeGeneration(std::vector<std::string> stop_strings = {},
                                                     int min_tokens = 0) {
  frontend::Choice request{.prompt = {'Q', ':'},
                           .stops = {.stop_strings = std::move(stop_strings)}};
  request.decoding.set_min_tokens(min_tokens);
  request.decoding.set_prompt_logprobs(0);
  return std::make_unique<frontend::Generation>(std::move(request), frontend::Bytes());
}

// A step that adds `text` to an output of `generated` tokens.
control::Progress Step(int generated, std::string_view text,
                       v1::FinishReason finish_reason = v1::FINISH_REASON_UNSPECIFIED) {
  control::Progress progress;
  progress.set_position(kPromptLength + generated);
  const std::vector<int32_t> tokens = frontend::Bytes().Encode(text, false).value();
  for (const int32_t token : tokens) {
    progress.add_tokens(token);
    progress.add_logprobs()->mutable_actual()->set_token_id(token);
  }
  progress.set_computed(progress.position() + progress.tokens_size() - 1);
  progress.set_finish_reason(finish_reason);
  return progress;
}

v1::GenerateReply Reply(frontend::Generation& generation, const control::Progress& progress) {
  return generation.Advance(progress).value().value();
}

TEST(GenerationTest, AStopStringAnywhereInAReportDropsAllAfterItAndOutranksTheLength) {
  const std::string text = "abcde";
  for (int stop = 0; stop < std::ssize(text); ++stop) {
    const v1::GenerateReply reply =
        Reply(*MakeGeneration({text.substr(stop, 1)}), Step(0, text, v1::FINISH_REASON_LENGTH));
    EXPECT_EQ(reply.text(), text.substr(0, stop));
    EXPECT_EQ(reply.finish_reason(), v1::FINISH_REASON_STOP);
    EXPECT_EQ(reply.token_ids_size(), stop + 1);
    EXPECT_EQ(reply.logprobs_size(), stop + 1);
    EXPECT_EQ(reply.usage().completion_tokens(), stop + 1);
  }
}

TEST(GenerationTest, AStopStringWithinMinTokensIsOrdinaryText) {
  EXPECT_EQ(Reply(*MakeGeneration({"."}, 2), Step(0, "a.b.c")).text(), "a.b");
}

TEST(GenerationTest, HeldBackTextSurvivesANewAttemptAndIsFlushedAtTheEnd) {
  const std::unique_ptr<frontend::Generation> generation = MakeGeneration({"<end>"});
  EXPECT_EQ(Reply(*generation, Step(0, "a\xE6\xAD")).text(), "a");
  generation->BeginAttempt({});
  EXPECT_EQ(Reply(*generation, Step(3, "\xAA<e")).text(), "歪");
  EXPECT_EQ(Reply(*generation, Step(6, "n", v1::FINISH_REASON_LENGTH)).text(), "<en");
}

TEST(GenerationTest, ThePromptIsScoredOnceHoweverManyAttemptsItTakes) {
  const std::unique_ptr<frontend::Generation> generation = MakeGeneration();
  control::Progress prefill = Step(0, "");
  prefill.add_prompt_logprobs();
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_TRUE(generation->BeginAttempt({}).decoding().has_prompt_logprobs());
    EXPECT_FALSE(generation->Advance(prefill).value().has_value());
  }
  EXPECT_EQ(Reply(*generation, Step(0, "a")).prompt_logprobs_size(), 1);
  EXPECT_FALSE(generation->BeginAttempt({}).decoding().has_prompt_logprobs());
}

// A request table over a started cluster, with what its one client has been told.
struct Scene {
  static constexpr seconds kPatience{10};

  Scene(int rank_count, int group_size, int spare_ranks = 0)
      : cluster(rank_count, group_size, spare_ranks),
        table(cluster.membership, metrics, frontend::Router(rank_count, {}),
              {.patience = kPatience}) {
    cluster.Start();
  }

  // The first goes to rank 0.
  frontend::RequestId Open(std::vector<std::string> stop_strings = {}) {
    const frontend::RequestId id = table.Open(
        "", {.call = ++calls},
        [this](const absl::StatusOr<v1::GenerateReply>& reply) {
          status = reply.status();
          if (reply.ok()) text += reply->text();
        },
        now);
    table.Start(id, MakeGeneration(std::move(stop_strings)));
    return id;
  }

  void Report(const control::AttemptId& id, control::Progress progress) {
    control::StepReport report;
    *progress.mutable_id() = id;
    *report.add_progress() = std::move(progress);
    table.OnReport(0, report, now);
  }

  void Wait(seconds time) { table.Reassign(now += time, "the obstacle"); }

  void Lose(int rank) {
    table.OnRankLost(rank, /*died_at_work=*/true);
    cluster.membership.Leave(rank);
    Wait({});
  }

  void Replace(int rank) {
    cluster.Join(rank);
    cluster.Settle(rank);
    Wait({});
  }

  control::AttemptId submitted(int rank) const { return cluster.last(rank).submit().id(); }

  FakeCluster cluster;
  frontend::RequestMetrics metrics{"model", {}};
  frontend::RequestTable table;
  frontend::Clock::time_point now;
  uint64_t calls = 0;
  std::string text;
  absl::Status status;
};

TEST(RequestTableTest, ALostRanksRequestResumesFromItsTokensAndTheOldAttemptIsIgnored) {
  Scene scene(2, 1);
  scene.Open();
  const control::AttemptId first = scene.submitted(0);
  scene.Report(first, Step(0, "ab"));
  scene.Lose(0);

  const control::Submit resumed = scene.cluster.last(1).submit();
  EXPECT_EQ(std::string(resumed.tokens().begin(), resumed.tokens().end()), "Q:ab");
  EXPECT_EQ(resumed.prompt_length(), kPromptLength);
  scene.Report(first, Step(2, "X"));
  scene.Report(resumed.id(), Step(2, "c", v1::FINISH_REASON_LENGTH));
  EXPECT_EQ(scene.text, "abc");
  EXPECT_TRUE(scene.cluster.last(1).has_submit()) << "a rank that finished needs no abort";
}

TEST(RequestTableTest, ASurvivorsRequestMovesIfAnotherGroupIsReady) {
  Scene scene(4, 2);
  scene.Open();
  const control::AttemptId first = scene.submitted(0);
  scene.Lose(1);
  EXPECT_EQ(scene.cluster.last(0).abort().id().attempt(), first.attempt());
  EXPECT_GT(scene.submitted(2).attempt(), first.attempt());
}

TEST(RequestTableTest, ASurvivorsRequestKeepsItsAttemptWhileTheOnlyGroupIsMended) {
  Scene scene(2, 2);
  scene.Open();
  const control::AttemptId first = scene.submitted(0);
  std::string expected;
  for (int outage = 0; outage < 16; ++outage) {
    scene.Lose(1);
    scene.Wait(seconds(1));
    scene.Replace(1);
    scene.Report(first, Step(std::ssize(expected), kEnoughToClear));
    expected += kEnoughToClear;
  }
  EXPECT_EQ(scene.text, expected);
}

TEST(RequestTableTest, ASurvivorsRequestLeavesItsCacheOnlyIfTheRecoveryIsSlow) {
  Scene scene(4, 2, /*spare_ranks=*/1);
  scene.Open();
  scene.Lose(1);
  scene.Wait(frontend::kLongestStay - seconds(1));
  EXPECT_TRUE(scene.cluster.last(0).has_epoch());
  scene.Wait(seconds(1));
  EXPECT_TRUE(scene.cluster.last(0).has_abort());
  EXPECT_TRUE(scene.cluster.last(2).has_submit());
}

TEST(RequestTableTest, ADrainingGroupFinishesItsRequestsAndBeginsNoOthers) {
  Scene scene(1, 1);
  scene.Open();
  const control::AttemptId attempt = scene.submitted(0);
  scene.cluster.membership.OnDraining(0);
  scene.Open();
  scene.Wait(seconds(1));
  EXPECT_EQ(scene.table.unassigned_count(), 1);
  EXPECT_TRUE(scene.table.HasAnyIn(0));
  scene.Report(attempt, Step(0, "a", v1::FINISH_REASON_LENGTH));
  EXPECT_FALSE(scene.table.HasAnyIn(0));
}

TEST(RequestTableTest, ARequestFailsAtTheRecoveryDeadline) {
  Scene scene(2, 2);
  scene.Open();
  scene.Lose(1);
  scene.Wait(Scene::kPatience - seconds(1));
  EXPECT_TRUE(IsOk(scene.status));
  scene.Wait(seconds(1));
  EXPECT_EQ(scene.status,
            absl::UnavailableError("no expert-parallel group is ready: the obstacle"));
  EXPECT_TRUE(scene.cluster.last(0).has_abort());
}

TEST(RequestTableTest, OutagesAddUpUntilARequestAdvances) {
  for (const bool advances : {false, true}) {
    Scene scene(2, 2);
    scene.Open();
    const control::AttemptId attempt = scene.submitted(0);
    scene.Lose(1);
    scene.Wait(Scene::kPatience - seconds(1));
    scene.Replace(1);
    if (advances) scene.Report(attempt, Step(0, kEnoughToClear));
    scene.Lose(1);
    scene.Wait(seconds(1));
    EXPECT_EQ(scene.status.ok(), advances);
  }
}

TEST(RequestTableTest, ARequestThatComesDuringAnOutageWaitsForItsEnd) {
  Scene scene(1, 1);
  scene.Lose(0);
  const frontend::RequestId id = scene.Open();
  EXPECT_EQ(scene.table.unassigned_count(), 1);
  scene.Replace(0);
  EXPECT_EQ(scene.submitted(0).request(), id);
  EXPECT_EQ(scene.table.unassigned_count(), 0);
}

TEST(RequestTableTest, OfTheRequestsUnderWhichRanksKeepDyingOnlyOneIsGivenUp) {
  // The rank that dies is the requests' own, or only holds their experts.
  for (const int ranks : {1, 3}) {
    Scene scene(ranks, ranks);
    scene.Open();
    const frontend::RequestId bystander = scene.Open();
    for (int death = 1; death <= 3; ++death) {
      EXPECT_TRUE(IsOk(scene.status));
      scene.Lose(ranks - 1);
      scene.Replace(ranks - 1);
      EXPECT_EQ(scene.table.unassigned_count(), death == 2 ? 1 : 0);
    }
    EXPECT_TRUE(FailsWith(scene.status, "ranks kept dying while this request ran"));
    EXPECT_TRUE(scene.table.HasAnyIn(0));
    scene.table.Cancel(bystander);
    EXPECT_FALSE(scene.table.HasAnyIn(0));
  }
}

TEST(RequestTableTest, TheSecondHalfOfTheSuspectsRunsAsSoonAsTheFirstHasAdvanced) {
  Scene scene(1, 1);
  scene.Open();
  scene.Open();
  for (int death = 0; death < 2; ++death) {
    scene.Lose(0);
    scene.Replace(0);
  }
  EXPECT_EQ(scene.table.unassigned_count(), 1);
  scene.Report(scene.submitted(0), Step(0, kEnoughToClear));
  EXPECT_EQ(scene.table.unassigned_count(), 0);
}

TEST(RequestTableTest, DeathsDuringOneRecoveryCountAsOne) {
  Scene scene(5, 5, /*spare_ranks=*/4);
  scene.Open();
  for (int rank = 1; rank < 5; ++rank) scene.Lose(rank);
  scene.Report(scene.cluster.workers[0].messages[3].submit().id(), Step(0, "a"));
  EXPECT_EQ(scene.text, "a");
}

TEST(RequestTableTest, ARequestThatAdvancesBetweenTheDeathsOfItsRanksIsNeverGivenUp) {
  Scene scene(1, 1);
  scene.Open();
  for (int death = 0; death < 30; ++death) {
    scene.Report(scene.submitted(0), Step(std::ssize(scene.text), kEnoughToClear));
    scene.Lose(0);
    scene.Replace(0);
  }
  EXPECT_TRUE(IsOk(scene.status));
  EXPECT_EQ(scene.text.size(), 30 * kEnoughToClear.size());
}

TEST(RequestTableTest, AStopStringOrACancellationAbortsTheRankAndSilencesItsLateReports) {
  for (const bool cancel : {false, true}) {
    Scene scene(1, 1);
    const frontend::RequestId id = scene.Open({"."});
    const control::AttemptId attempt = scene.submitted(0);
    scene.Report(attempt, Step(0, "a"));
    cancel ? scene.table.Cancel(id) : scene.Report(attempt, Step(1, "."));
    EXPECT_EQ(scene.cluster.last(0).abort().id().request(), id);
    scene.Report(attempt, Step(cancel ? 1 : 2, "b"));
    EXPECT_EQ(scene.text, "a");
    EXPECT_TRUE(IsOk(scene.status));
  }
}

TEST(RequestTableTest, AGapInTheTokensFailsTheRequest) {
  Scene scene(1, 1);
  scene.Open();
  scene.Report(scene.submitted(0), Step(1, "b"));
  EXPECT_TRUE(FailsWith(scene.status, "position 3 of a sequence of 2"));
}

}  // namespace
}  // namespace conclave::coordinator
