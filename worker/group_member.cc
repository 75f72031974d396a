#include "worker/group_member.h"

#include <utility>
#include <vector>

#include "base/status.h"
#include "worker/exchange/row_exchange.h"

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
      epoch_(epoch.number()),
      loop_({.incarnation = epoch.incarnation(), .epoch = epoch.number()}, engine, *communicator_,
            *exchange_) {
  inbox_.Attach(communicator_.get(), exchange_.get());
  engine_.WakeWith([&inbox] { inbox.Nudge(); });
}

GroupMember::~GroupMember() {
  engine_.WakeWith(nullptr);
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

}  // namespace conclave::worker
