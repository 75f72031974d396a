#include "worker/group_member.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/status.h"

namespace conclave::worker {

Placement PlacementOf(const control::Epoch& epoch) {
  Placement placement;
  for (const control::Epoch::LayerPlacement& layer : epoch.layers()) {
    placement.emplace_back(layer.owners().begin(), layer.owners().end());
  }
  return placement;
}

absl::StatusOr<std::unique_ptr<GroupMember>> GroupMember::Listen(
    const control::Epoch& epoch, const std::string& address,
    const CommunicatorFactory& make_communicator, Engine& engine, Inbox& inbox) {
  const CommunicatorOptions options{
      .rank = epoch.group_rank(),
      .size = epoch.group_size(),
      .address = address,
      .timeout = std::chrono::seconds(engine.settings().exchange_timeout_seconds()),
      .on_wait = [&watch = engine.watch()](std::chrono::nanoseconds waited) {
        watch.pulse.Beat();
        watch.tally.AddWait(waited);
      }};
  ASSIGN_OR_RETURN(std::unique_ptr<Communicator> communicator,
                   options.size == 1 ? MakeSoloCommunicator() : make_communicator(options));
  const ExchangeSetup setup{.communicator = *communicator,
                            .placement = PlacementOf(epoch),
                            .limits = engine.LimitsInGroup(options.size),
                            .timeout = options.timeout};
  ASSIGN_OR_RETURN(std::unique_ptr<ExpertExchange> exchange,
                   options.size == 1 ? MakeLocalExchange() : engine.backend().MakeExchange(setup));
  return std::unique_ptr<GroupMember>(
      new GroupMember(epoch, std::move(communicator), std::move(exchange), engine, inbox));
}

GroupMember::GroupMember(const control::Epoch& epoch, std::unique_ptr<Communicator> communicator,
                         std::unique_ptr<ExpertExchange> exchange, Engine& engine, Inbox& inbox)
    : engine_(engine),
      inbox_(inbox),
      communicator_(std::move(communicator)),
      exchange_(std::move(exchange)),
      graphs_(engine.backend(), *exchange_, engine.max_step_tokens()),
      header_{.incarnation = epoch.incarnation(), .epoch = epoch.number()} {
  inbox_.Attach(communicator_.get(), exchange_.get());
}

GroupMember::~GroupMember() {
  inbox_.Attach(nullptr);
  // It goes first, because it may have receives posted into the exchange's buffers.
  communicator_.reset();
  exchange_->Drain();
}

control::Loaded GroupMember::Introduce() const {
  control::Loaded loaded;
  loaded.set_epoch(epoch());
  loaded.set_rendezvous(communicator_->rendezvous());
  loaded.set_exchange_rendezvous(exchange_->rendezvous());
  loaded.set_expert_bytes(engine_.Describe().expert_bytes());
  return loaded;
}

absl::Status GroupMember::Connect(const control::Connect& connect) {
  const std::vector<std::string> addresses(connect.rendezvous().begin(),
                                           connect.rendezvous().end());
  RETURN_IF_ERROR(communicator_->Connect(addresses));
  RETURN_IF_ERROR(exchange_->Connect(connect.exchange_rendezvous()));
  connected_ = true;
  return absl::OkStatus();
}

absl::Status GroupMember::Step(absl::FunctionRef<void()> report) {
  engine_.scheduler().AwaitGuides();
  const StepPlan& plan = engine_.scheduler().Plan();
  if (engine_.scheduler().AnnounceNewcomers()) report();
  if (plan.empty()) {
    ASSIGN_OR_RETURN(const bool opened, communicator_->Sleep());
    if (!opened) return absl::OkStatus();
  }
  RETURN_IF_ERROR(Begin(plan));
  RETURN_IF_ERROR(engine_.QueueLayers(*exchange_, graphs_));
  while (true) {
    RETURN_IF_ERROR(engine_.FinishStep(plan, headers_, *exchange_, graphs_));
    const StepPlan* next = inbox_.has_news() ? nullptr : engine_.TakeNextStep();
    if (next == nullptr) engine_.Commit();
    engine_.watch().tally.AddStep(std::chrono::steady_clock::now() - step_start_);
    if (next == nullptr) return absl::OkStatus();
    engine_.watch().pulse.Begin(Pace::kPrompt);
    RETURN_IF_ERROR(BeginAndCommit(*next, report));
  }
}

absl::Status GroupMember::Begin(const StepPlan& plan) {
  step_start_ = std::chrono::steady_clock::now();
  ++header_.step;
  header_.token_count = std::ssize(plan.tokens);
  header_.drafting = std::ranges::count_if(plan.draws, &SequenceDraws::may_draft);
  header_.prefill_work = plan.prefill_work;
  ASSIGN_OR_RETURN(headers_, communicator_->ExchangeHeaders(header_));
  RETURN_IF_ERROR(CheckAgreement());
  engine_.BeginPass(plan, headers_, graphs_);
  return absl::OkStatus();
}

absl::Status GroupMember::BeginAndCommit(const StepPlan& next, absl::FunctionRef<void()> report) {
  absl::Status status = Begin(next);
  // Any other way of queuing the layers takes long, and the tokens must not wait for it.
  const bool replays = status.ok() && graphs_.Replays(Pass::kModel);
  if (replays) status = engine_.QueueLayers(*exchange_, graphs_);
  engine_.Commit();
  report();
  return status.ok() && !replays ? engine_.QueueLayers(*exchange_, graphs_) : status;
}

absl::Status GroupMember::CheckAgreement() const {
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

}  // namespace conclave::worker
