#include "worker/step_loop.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "worker/speculation/drafter.h"

namespace conclave::worker {
namespace {

// A larger step takes long to queue, and the tokens of the one before must not wait for that. The
// device's pause is then small beside the step.
constexpr int kMostRowsQueuedAhead = 1024;

// N-grams are looked up on the host, among the tokens that a step has drawn.
bool RunsAhead(Engine& engine) {
  return engine.backend().traits().asynchronous &&
         engine.settings().speculation().method() != control::Speculation::METHOD_NGRAM;
}

int64_t Largest(std::span<const StepHeader> headers, int64_t StepHeader::* field) {
  return std::ranges::max(headers, {}, field).*field;
}

}  // namespace

StepLoop::StepLoop(StepHeader epoch, Engine& engine, Communicator& communicator,
                   ExpertExchange& exchange)
    : engine_(engine),
      communicator_(communicator),
      exchange_(exchange),
      mover_(engine.mover()),
      runs_ahead_(RunsAhead(engine)),
      graphs_(engine.backend(), exchange, engine.max_step_tokens()),
      header_(epoch) {}

// The device may still be using the graphs, and have downloads for the steps. If it is broken,
// later waits say so too.
StepLoop::~StepLoop() {
  engine_.backend().device().Synchronize().IgnoreError();
  if (mover_ != nullptr) mover_->AbandonCopies();
}

absl::Status StepLoop::Run(absl::FunctionRef<void()> report) {
  // A held plan may write to pages that its sequence has since given up.
  if (mover_ != nullptr && held_plan_ == nullptr)
    RETURN_IF_ERROR(mover_->Tend(running_ != nullptr));
  const StepPlan* plan = NextPlan();
  if (mover_ != nullptr) mover_->BeginReads();
  if (plan != nullptr && engine_.scheduler().AnnounceNewcomers()) report();
  if (running_ == nullptr && plan->empty()) {
    ASSIGN_OR_RETURN(const bool opened, communicator_.Sleep());
    if (!opened) return absl::OkStatus();
  }
  Step& step = running_ == steps_.data() ? steps_.back() : steps_.front();
  RETURN_IF_ERROR(Agree(plan, step));

  const Step* before = std::exchange(running_, nullptr);
  const int64_t most_rows = Largest(step.headers, &StepHeader::token_count);
  if (before != nullptr) {
    if (most_rows == 0 || Largest(step.headers, &StepHeader::needs_commit) > 0) {
      if (plan != nullptr && !plan->empty()) held_plan_ = plan;
      return Finish(*before);
    }
    if (most_rows > kMostRowsQueuedAhead || graphs_.WaitsForDevice(step.headers)) {
      RETURN_IF_ERROR(Finish(*std::exchange(before, nullptr)));
      report();
    }
  }
  RETURN_IF_ERROR(Queue(*plan, step));
  if (!runs_ahead_) return Finish(step);
  running_ = &step;
  return before != nullptr ? Finish(*before) : absl::OkStatus();
}

const StepPlan* StepLoop::NextPlan() {
  if (held_plan_ != nullptr) return std::exchange(held_plan_, nullptr);
  Scheduler& scheduler = engine_.scheduler();
  if (running_ != nullptr) {
    // What arrives during a long step must not also wait for the next, and its time sets that
    // one's share of prefill.
    const bool is_long =
        Largest(running_->headers, &StepHeader::token_count) > kMostRowsQueuedAhead;
    if (is_long || engine_.experts().has_chores()) return nullptr;
    return scheduler.PlanAhead(running_->depth);
  }
  scheduler.AwaitGuides();
  return &scheduler.Plan();
}

absl::Status StepLoop::Agree(const StepPlan* plan, Step& step) {
  step.begun_at = Clock::now();
  header_ = {.incarnation = header_.incarnation, .epoch = header_.epoch, .step = header_.step + 1};
  if (plan == nullptr) {
    header_.needs_commit = 1;
  } else {
    header_.token_count = std::ssize(plan->tokens);
    header_.shallow_count = plan->shallow_rows;
    header_.drafting = plan->chains;
    header_.prefill_work = plan->prefill_work;
  }
  ASSIGN_OR_RETURN(const std::span<const StepHeader> headers,
                   communicator_.ExchangeHeaders(header_));
  step.headers.assign(headers.begin(), headers.end());
  step.agreed_at = Clock::now();
  return CheckAgreement(headers);
}

absl::Status StepLoop::CheckAgreement(std::span<const StepHeader> headers) const {
  for (size_t rank = 0; rank < headers.size(); ++rank) {
    const StepHeader& theirs = headers[rank];
    if (theirs.incarnation != header_.incarnation || theirs.epoch != header_.epoch ||
        theirs.step != header_.step || theirs.drafting < 0 || theirs.shallow_count < 0 ||
        theirs.shallow_count > theirs.token_count || theirs.drafting > theirs.token_count ||
        theirs.token_count > engine_.max_step_tokens()) {
      return Unavailable(
          "group rank {} opened step {} of epoch {} with {} tokens, in step {} of {}", rank,
          theirs.step, theirs.epoch, theirs.token_count, header_.step, header_.epoch);
    }
  }
  return absl::OkStatus();
}

absl::Status StepLoop::Queue(const StepPlan& plan, Step& step) {
  const Backend::Traits& traits = engine_.backend().traits();
  // A GPU is watched apart.
  if (traits.asynchronous) engine_.watch().pulse.Begin(Pace::kSlow);
  step.plan = plan.empty() ? nullptr : &plan;
  step.depth = DraftDepth(engine_.settings().speculation(), engine_.model(),
                          {traits.spare_rows, engine_.max_step_tokens()}, step.headers);
  RETURN_IF_ERROR(engine_.runner().QueueStep(plan, step.depth, step.headers, graphs_, step.passes));
  step.copies = mover_ != nullptr ? mover_->queued() : 0;
  step.fence = engine_.backend().device().PlaceFence();
  return absl::OkStatus();
}

absl::Status StepLoop::Finish(const Step& step) {
  if (engine_.backend().traits().asynchronous) engine_.watch().pulse.Begin(Pace::kSlow);
  RETURN_IF_ERROR(engine_.backend().device().Await(step.fence));
  RETURN_IF_ERROR(exchange_.ConfirmStep());
  // A step that was queued ahead began when the one before it ended.
  const Clock::time_point free_at = std::exchange(finished_at_, Clock::now());
  engine_.OnStep(step.headers, step.passes, finished_at_ - std::max(step.agreed_at, free_at));
  if (step.plan != nullptr) {
    Scheduler& scheduler = engine_.scheduler();
    scheduler.Commit(step.passes.front(),
                     MakeDrafts(engine_.settings().speculation(), step.depth,
                                {*step.plan, step.passes, scheduler.planned()}));
  }
  engine_.watch().tally.AddStep(finished_at_ - std::max(step.begun_at, free_at));
  if (mover_ == nullptr) return absl::OkStatus();
  mover_->OnCopied(step.copies);
  return mover_->SavePublished();
}

}  // namespace conclave::worker
