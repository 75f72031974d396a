#include "worker/session.h"

#include <unistd.h>

#include <utility>

#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/hub/hub.h"
#include "worker/exchange/nccl_environment.h"
#include "worker/host/host.h"

namespace conclave::worker {

absl::Status Session::Run() {
  SayHello();
  absl::Status status = Serve();
  if (absl::IsCancelled(status)) status = absl::OkStatus();
  // Leaving the epoch breaks the peers' exchange, and the coordinator should hear the cause first.
  if (!status.ok()) {
    control::WorkerMessage farewell;
    farewell.mutable_failed()->set_reason(std::string(Message(status)));
    link_.Send(std::move(farewell));
  }
  LeaveEpoch();
  monitor_.reset();
  state_.vitals.delayed = false;
  state_.drain_timeout = std::chrono::milliseconds(0);
  state_.vitals.stage = Vitals::Stage::kJoining;
  if (state_.engine) state_.engine->scheduler().AbortAll();
  return status;
}

void Session::SayHello() {
  control::WorkerMessage message;
  control::Hello& hello = *message.mutable_hello();
  hello.set_protocol_version(control::PROTOCOL_VERSION);
  hello.set_host(HostName());
  hello.set_pid(getpid());
  hello.set_device(options_.device);
  if (options_.preferred_rank) hello.set_preferred_rank(*options_.preferred_rank);
  if (state_.last_epoch) *hello.mutable_last_epoch() = *state_.last_epoch;
  link_.Send(std::move(message));
}

absl::Status Session::Serve() {
  Pulse& pulse = state_.watch.pulse;
  while (!inbox_.closed()) {
    while (const std::optional<control::CoordinatorMessage> message = inbox_.Pop()) {
      pulse.Begin(Pace::kSlow);
      RETURN_IF_ERROR(Handle(*message));
    }
    SendReport();
    if (preloader_ && !(member_ && member_->has_running_step())) preloader_->TakeTurn();
    pulse.Begin(Pace::kPrompt);
    if (member_ && member_->connected()) {
      RETURN_IF_ERROR(LeaveEpochIfOver(member_->Step([this] { SendReport(); })));
    } else {
      inbox_.Wait();
    }
  }
  return absl::OkStatus();
}

absl::Status Session::Handle(const control::CoordinatorMessage& message) {
  if (!rank_ && !message.has_welcome()) return Internal("the coordinator sent no welcome");
  switch (message.kind_case()) {
    case control::CoordinatorMessage::kWelcome:
      return Prepare(message.welcome());
    case control::CoordinatorMessage::kEpoch:
      return LeaveEpochIfOver(BeginEpoch(message.epoch()));
    case control::CoordinatorMessage::kConnect:
      return LeaveEpochIfOver(Connect(message.connect()));
    case control::CoordinatorMessage::kSuspend:
      LeaveEpoch();
      break;
    case control::CoordinatorMessage::kPeers:
      monitor_->SetPeers(message.peers());
      break;
    case control::CoordinatorMessage::kSubmit:
      state_.engine->scheduler().Add(message.submit(), grammars_->GuideFor(message.submit()));
      break;
    case control::CoordinatorMessage::kAbort:
      state_.engine->scheduler().Abort(message.abort().id());
      break;
    case control::CoordinatorMessage::kPreload:
      preloader_->Begin(message.preload());
      break;
    case control::CoordinatorMessage::KIND_NOT_SET:  // from a newer coordinator
      break;
  }
  return absl::OkStatus();
}

absl::Status Session::Prepare(const control::Welcome& welcome) {
  rank_ = welcome.rank();
  SetRankOfProcess(*rank_);
  state_.vitals.stage = Vitals::Stage::kLoading;
  state_.watch.pulse.Begin(Pace::kUnwatched);
  address_ = options_.advertise_address;
  if (address_.empty()) {
    ASSIGN_OR_RETURN(address_, LocalAddressTowards(options_.coordinator));
  }
  if (options_.device == "cuda") ChooseNcclInterface(address_);
  ASSIGN_OR_RETURN(monitor_,
                   Monitor::Start(welcome, address_,
                                  {state_.watch, state_.vitals, link_, inbox_, options_.on_stall}));
  grammars_.emplace(std::vector(welcome.vocabulary().begin(), welcome.vocabulary().end()),
                    [&inbox = inbox_] { inbox.Nudge(); });
  RETURN_IF_ERROR(LoadEngine(welcome.settings()));
  Engine& engine = *state_.engine;
  RETURN_IF_ERROR(engine.HoldExperts(PlacementOf(welcome.home()), welcome.home().group_rank(),
                                     [&] { return inbox_.closed(); }));
  preloader_.emplace(engine, inbox_, link_).Resume();

  control::WorkerMessage message;
  const control::Prepared& prepared = *message.mutable_prepared() = engine.Describe();
  spdlog::info("rank {} holds {} of experts, and has room for {} tokens and {} lost ranks ({})",
               *rank_, PrintableBytes(prepared.expert_bytes()), prepared.kv_cache_tokens(),
               prepared.spare_ranks(), engine.backend().device().description());
  state_.vitals.has_loaded = true;
  state_.vitals.stage = Vitals::Stage::kWaiting;
  state_.drain_timeout = std::chrono::milliseconds(welcome.deadlines().drain_timeout_ms());
  link_.Send(std::move(message));
  engine.RecountCaches();
  return absl::OkStatus();
}

absl::Status Session::LoadEngine(const control::EngineSettings& settings) {
  std::unique_ptr<Engine>& engine = state_.engine;
  if (engine && engine->Suits(settings)) return absl::OkStatus();
  engine.reset();
  const auto still_wanted = [&](const checkpoint::DownloadProgress& /*progress*/) {
    return !inbox_.closed();
  };
  const checkpoint::Files files =
      settings.dummy_weights() ? checkpoint::Files::kAllButWeights : checkpoint::Files::kAll;
  ASSIGN_OR_RETURN(const checkpoint::LocatedModel model,
                   options_.model.empty()
                       ? checkpoint::LocateModel(settings.model(), settings.revision(),
                                                 still_wanted, files, settings.config_overrides())
                       : checkpoint::LocateModel(options_.model, "", still_wanted, files,
                                                 settings.config_overrides()));
  const checkpoint::OpenOptions open = {
      .prediction_block = settings.speculation().method() == control::Speculation::METHOD_MTP,
      .config_overrides = settings.config_overrides()};
  ASSIGN_OR_RETURN(std::unique_ptr<checkpoint::Checkpoint> checkpoint,
                   settings.dummy_weights() ? checkpoint::Checkpoint::OpenDummy(model.folder, open)
                                            : checkpoint::Checkpoint::Open(model.folder, open));
  ASSIGN_OR_RETURN(std::unique_ptr<Backend> backend,
                   options_.device == "cuda"
                       ? MakeCudaBackend(options_.local, settings, *checkpoint, state_.watch.device)
                       : MakeCpuBackend(options_.local, settings));
  ASSIGN_OR_RETURN(engine,
                   Engine::Load(settings, std::move(checkpoint), std::move(backend), state_.watch,
                                {options_.coordinator, options_.local.count}));
  return absl::OkStatus();
}

absl::Status Session::BeginEpoch(const control::Epoch& epoch) {
  LeaveEpoch();
  preloader_->Forget();
  state_.last_epoch.emplace().set_incarnation(epoch.incarnation());
  state_.last_epoch->set_number(epoch.number());
  Engine& engine = *state_.engine;
  engine.LimitSteps(epoch.max_step_tokens());
  const absl::Status held = [&]() -> absl::Status {
    RETURN_IF_ERROR(engine.HoldExperts(PlacementOf(epoch), epoch.group_rank(), [&] {
      state_.watch.pulse.Beat();
      return inbox_.epoch_ended();
    }));
    // The exchange's buffers need room too.
    ASSIGN_OR_RETURN(
        member_, GroupMember::Listen(epoch, address_, options_.make_communicator, engine, inbox_));
    return absl::OkStatus();
  }();
  // Exiting would turn one loss into two, and the next survivor would fail in the same way.
  if (!held.ok() && !absl::IsCancelled(held) &&
      epoch.group_size() < engine.settings().expert_parallel_size()) {
    ReportInterruption(epoch.number(), held, /*cannot_adopt=*/true);
    return absl::OkStatus();
  }
  RETURN_IF_ERROR(held);

  control::WorkerMessage message;
  *message.mutable_loaded() = member_->Introduce();
  link_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status Session::Connect(const control::Connect& connect) {
  if (!member_ || member_->epoch() != connect.epoch()) return absl::OkStatus();
  RETURN_IF_ERROR(member_->Connect(connect));
  preloader_->Resume();
  state_.vitals.stage = Vitals::Stage::kReady;
  control::WorkerMessage message;
  message.mutable_ready()->set_epoch(connect.epoch());
  link_.Send(std::move(message));
  return absl::OkStatus();
}

absl::Status Session::LeaveEpochIfOver(const absl::Status& status) {
  if (absl::IsUnavailable(status) && member_) {
    ReportInterruption(member_->epoch(), status, /*cannot_adopt=*/false);
  } else if (!absl::IsCancelled(status)) {
    return status;
  }
  LeaveEpoch();
  return absl::OkStatus();
}

void Session::LeaveEpoch() {
  state_.vitals.stage = Vitals::Stage::kWaiting;
  state_.watch.pulse.Begin(Pace::kSlow);
  member_.reset();
}

void Session::ReportInterruption(uint64_t epoch, const absl::Status& reason, bool cannot_adopt) {
  control::WorkerMessage message;
  control::Interrupted& interrupted = *message.mutable_interrupted();
  interrupted.set_epoch(epoch);
  interrupted.set_reason(std::string(Message(reason)));
  interrupted.set_cannot_adopt(cannot_adopt);
  link_.Send(std::move(message));
}

void Session::SendReport() {
  if (!preloader_) return;
  while (std::optional<control::CacheNews> news = state_.engine->TakeCacheNews()) {
    control::WorkerMessage message;
    *message.mutable_cache_news() = *std::move(news);
    link_.Send(std::move(message));
  }
  std::optional<control::StepReport> report = state_.engine->TakeReport();
  if (!report) return;
  control::WorkerMessage message;
  *message.mutable_report() = *std::move(report);
  link_.Send(std::move(message));
}

}  // namespace conclave::worker
