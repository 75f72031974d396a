#include "worker/step_loop.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {

absl::Status StepLoop::Run(absl::FunctionRef<void()> report) {
  Scheduler& scheduler = engine_.scheduler();
  Runner& runner = engine_.runner();
  const bool speculates =
      engine_.settings().speculation().method() != control::Speculation::METHOD_NONE;
  // A device that works on its own leaves the host time to plan the next step.
  const bool plans_ahead = engine_.backend().traits().asynchronous && !speculates;

  scheduler.AwaitGuides();
  // Always the scheduler's latest: a commit replaces it by the one that was planned ahead.
  const StepPlan& plan = scheduler.Plan();
  if (scheduler.AnnounceNewcomers()) report();
  if (plan.empty()) {
    ASSIGN_OR_RETURN(const bool opened, communicator_.Sleep());
    if (!opened) return absl::OkStatus();
  }
  RETURN_IF_ERROR(Begin(plan));
  runner.SetPageTables(plan);
  RETURN_IF_ERROR(runner.QueueLayers(graphs_));

  while (true) {
    runner.QueueOutputs(plan, result_);
    const StepPlan* next = plans_ahead ? scheduler.PlanAhead() : nullptr;
    if (next != nullptr) runner.SetPageTables(*next);
    RETURN_IF_ERROR(runner.Wait());

    ASSIGN_OR_RETURN(Drafts drafts, speculates ? Draft(plan, result_) : Drafts());
    RETURN_IF_ERROR(exchange_.ConfirmStep());
    engine_.OnStep(headers_, Clock::now() - agreed_at_);
    for (int layer = 0; layer < engine_.model().main_layers(); ++layer) TallyExperts(layer);

    const bool goes_on = next != nullptr && !inbox_.has_news() && scheduler.ResolveAhead(result_);
    if (!goes_on) scheduler.Commit(result_, std::move(drafts));
    engine_.watch().tally.AddStep(Clock::now() - begun_at_);
    if (!goes_on) return absl::OkStatus();

    // A graph gets the next step running before this one is committed. Any other way of queuing the
    // layers takes long, and the tokens must not wait for it.
    engine_.watch().pulse.Begin(Pace::kPrompt);
    absl::Status status = Begin(*next);
    const bool replays = status.ok() && graphs_.Replays(Pass::kModel);
    if (replays) status = runner.QueueLayers(graphs_);
    scheduler.Commit(result_);
    report();
    RETURN_IF_ERROR(status);
    if (!replays) RETURN_IF_ERROR(runner.QueueLayers(graphs_));
  }
}

absl::Status StepLoop::Begin(const StepPlan& plan) {
  begun_at_ = Clock::now();
  ++header_.step;
  header_.token_count = std::ssize(plan.tokens);
  header_.drafting = std::ranges::count_if(plan.draws, &SequenceDraws::may_draft);
  header_.prefill_work = plan.prefill_work;
  ASSIGN_OR_RETURN(headers_, communicator_.ExchangeHeaders(header_));
  RETURN_IF_ERROR(CheckAgreement());
  agreed_at_ = Clock::now();
  engine_.runner().BeginPass(plan, headers_, graphs_);
  return absl::OkStatus();
}

absl::Status StepLoop::CheckAgreement() const {
  for (size_t rank = 0; rank < headers_.size(); ++rank) {
    const StepHeader& theirs = headers_[rank];
    if (theirs.incarnation != header_.incarnation || theirs.epoch != header_.epoch ||
        theirs.step != header_.step || theirs.drafting < 0 ||
        theirs.drafting > theirs.token_count || theirs.token_count > engine_.max_step_tokens()) {
      return Unavailable(
          "group rank {} opened step {} of epoch {} with {} tokens, in step {} of {}", rank,
          theirs.step, theirs.epoch, theirs.token_count, header_.step, header_.epoch);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<Drafts> StepLoop::Draft(const StepPlan& plan, const StepResult& result) {
  const control::Speculation& speculation = engine_.settings().speculation();
  const DraftBudget budget = {engine_.backend().traits().spare_rows, engine_.max_step_tokens()};
  const PassRunner run = [&](const StepPlan& pass, StepResult& drawn) {
    RETURN_IF_ERROR(engine_.runner().RunPass(pass, headers_, graphs_, drawn));
    TallyExperts(engine_.model().main_layers());
    return absl::OkStatus();
  };
  return MakeDrafts(speculation, DraftDepth(speculation, budget, headers_),
                    {plan, result, engine_.scheduler().planned()}, run);
}

void StepLoop::TallyExperts(int layer) {
  const std::span<const int32_t> offsets = engine_.runner().ExpertOffsets(layer);
  if (!offsets.empty()) engine_.watch().tally.AddExpertRows(layer, offsets);
}

}  // namespace conclave::worker
