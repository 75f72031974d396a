// A rank of a small model on the CPU, which may pass for a GPU, with a peer that follows a script.
#pragma once

#include <algorithm>
#include <array>
#include <functional>
#include <string>

#include <gtest/gtest.h>

#include "tests/checkpoint/draft_checkpoint.h"
#include "tests/status_expectations.h"
#include "worker/exchange/row_exchange.h"
#include "worker/group_member.h"

namespace conclave::worker::scripted {

// What a rank does, as letters: l runs the layers, r replays something, f finishes a step, and t
// reports tokens.
struct Script {
  std::string events;
  int recordings = 0;
  std::function<bool()> breaks = [] { return false; };  // asked at each round with the peers
  std::function<bool()> peer_needs_commit = [] { return false; };
};

// For a rank that holds every expert.
class ScriptedExchange final : public RowExchange {
 public:
  enum class Moment : uint8_t { kNever, kBeginDispatch, kFinishDispatch };

  // At `erases` it zeroes the layer's input, of which the routed experts have a copy.
  explicit ScriptedExchange(Script& script, Moment erases = Moment::kNever)
      : script_(script), erases_(erases) {}

  void BeginStep(std::span<const StepHeader> /*headers*/) override {}
  bool waits_for_device() const override { return false; }

  absl::Status BeginDispatch(int layer, const RoutedRows& own) override {
    if (layer == 0) script_.events += 'l';
    own_ = own;
    copy_.assign(own.rows.floats(), own.rows.row(own.rows.count));
    if (erases_ == Moment::kBeginDispatch) std::fill_n(own_.rows.floats(), copy_.size(), 0);
    return absl::OkStatus();
  }
  absl::StatusOr<RoutedRows> FinishDispatch() override {
    if (erases_ == Moment::kFinishDispatch) std::fill_n(own_.rows.floats(), copy_.size(), 0);
    own_.rows.data = copy_.data();
    return own_;
  }
  absl::Status BeginCombine(const ExpertOutputs& computed) override {
    computed_ = computed;
    return absl::OkStatus();
  }
  absl::StatusOr<ExpertOutputs> FinishCombine() override { return computed_; }

  absl::Status ConfirmStep() override {
    if (script_.breaks()) return Unavailable("the peer did not finish");
    script_.events += 'f';
    return absl::OkStatus();
  }

 private:
  Script& script_;
  const Moment erases_;
  RoutedRows own_;
  std::vector<float> copy_;
  ExpertOutputs computed_;
};

// Stands for a peer that has no requests and no experts.
class IdlePeer final : public Communicator {
 public:
  explicit IdlePeer(Script& script) : script_(script) {}

  int rank() const override { return 0; }
  int size() const override { return 2; }
  std::string rendezvous() const override { return {}; }
  absl::Status Connect(std::span<const std::string> /*rendezvous*/) override { return {}; }
  absl::StatusOr<bool> Sleep() override { return false; }
  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    if (script_.breaks()) return Unavailable("the peer sent no header");
    headers_ = {own, {own.incarnation, own.epoch, own.step}};
    headers_.back().needs_commit = script_.peer_needs_commit() ? 1 : 0;
    return headers_;
  }
  absl::Status BeginAllToAll(std::span<const Transfer> /*transfers*/) override { return {}; }
  absl::Status FinishAllToAll() override { return {}; }
  void Wake() override {}
  void Cancel() override {}

 private:
  Script& script_;
  std::array<StepHeader, 2> headers_;
};

enum class Kind : uint8_t { kCpu, kEagerGpu, kGpu };

// The CPU, with a GPU's traits. A replay runs the layers again.
class GpuLikeBackend final : public Backend {
 public:
  GpuLikeBackend(int max_recorded_rows, Script& script) : script_(script) {
    traits_.asynchronous = true;
    traits_.max_recorded_rows = max_recorded_rows;
  }

  kernels::Device& device() override { return cpu_->device(); }
  const Traits& traits() const override { return traits_; }
  absl::Status Verify(const checkpoint::Checkpoint& /*checkpoint*/,
                      const kernels::SelfCheckShapes& /*shapes*/) override {
    return {};
  }
  absl::StatusOr<std::unique_ptr<ExpertExchange>> MakeExchange(
      const ExchangeSetup& /*setup*/) override {
    return std::make_unique<ScriptedExchange>(script_);
  }
  absl::StatusOr<std::function<void()>> Record(
      const std::function<absl::Status()>& queue_work) override {
    ++script_.recordings;
    return [this, queue_work] {
      script_.events += 'r';
      CONCLAVE_CHECK(queue_work().ok());
    };
  }

 private:
  Script& script_;
  const std::unique_ptr<Backend> cpu_ = MakeCpuBackend({.threads = 1}, {}).value();
  Traits traits_ = cpu_->traits();
};

// A worker's stepping thread, without the coordinator.
class Rank {
 public:
  Rank(Kind kind, const char* config, int cache_tokens, int depth = 0, int step_tokens = 32,
       uint64_t host_tier_bytes = 0)
      : kind_(kind) {
    files_.Configure(config);
    if (depth > 0) files_.Configure(R"({"num_nextn_predict_layers": 1})");
    files_.Write();
    std::unique_ptr<checkpoint::Checkpoint> checkpoint =
        checkpoint::Checkpoint::OpenDummy(files_.folder.path(), {.prediction_block = depth > 0})
            .value();
    control::EngineSettings settings;
    if (depth > 0) settings.mutable_speculation()->set_method(control::Speculation::METHOD_MTP);
    settings.mutable_speculation()->set_depth(depth);
    settings.set_checkpoint_fingerprint(checkpoint->fingerprint());
    settings.set_cache_type("float32");
    settings.set_block_size(16);
    settings.set_kv_cache_tokens(cache_tokens);
    settings.set_max_num_seqs(4);
    settings.set_max_num_batched_tokens(step_tokens);
    settings.set_prefix_caching(true);
    settings.set_expert_parallel_size(2);
    if (host_tier_bytes > 0) settings.mutable_offloading()->set_host_bytes(host_tier_bytes);
    std::unique_ptr<Backend> backend =
        kind == Kind::kCpu ? MakeCpuBackend({.threads = 1}, {}).value()
                           : std::make_unique<GpuLikeBackend>(kind == Kind::kGpu ? 16 : 0, script);
    engine = Engine::Load(settings, std::move(checkpoint), std::move(backend), watch_,
                          {files_.folder.path().string()})
                 .value();
  }

  // The rank holds every expert.
  void Join() {
    member_.reset();
    control::Epoch epoch;
    epoch.set_group_size(kind_ == Kind::kCpu ? 1 : 2);
    for (size_t layer = 0; layer < engine->model().layers.size(); ++layer) {
      auto& owners = *epoch.add_layers()->mutable_owners();
      for (int expert = 0; expert < checkpoint::DraftCheckpoint::kExperts; ++expert) {
        owners.Add(0);
      }
    }
    ASSERT_TRUE(
        IsOk(engine->HoldExperts(PlacementOf(epoch), epoch.group_rank(), [] { return false; })));
    const auto make = [&](const CommunicatorOptions&) -> std::unique_ptr<Communicator> {
      return std::make_unique<IdlePeer>(script);
    };
    member_ = GroupMember::Listen(epoch, "", make, *engine, inbox_).value();
  }

  void Submit(const control::Submit& submit) {
    control::CoordinatorMessage message;
    *message.mutable_submit() = submit;
    inbox_.Push(message);
  }

  void Abort(uint64_t request) {
    control::CoordinatorMessage message;
    message.mutable_abort()->mutable_id()->set_request(request);
    inbox_.Push(message);
  }

  // Steps until no request is left.
  void Serve(const std::function<void(const control::StepReport&)>& read) {
    bool is_idle = false;
    const auto send_report = [&] {
      const std::optional<control::StepReport> report = engine->TakeReport();
      if (!report) return;
      if (report->computed_tokens() > 0) {
        script.events += 't';
        if (member_->has_running_step()) ++steps_ahead;
      }
      is_idle = report->load().running() + report->load().waiting() == 0;
      read(*report);
    };
    while (true) {
      send_report();
      while (const std::optional<control::CoordinatorMessage> message = inbox_.Pop()) {
        if (message->has_submit()) engine->scheduler().Add(message->submit());
        if (message->has_abort()) engine->scheduler().Abort(message->abort().id());
        send_report();
      }
      if (is_idle && !member_->has_running_step()) return;
      if (!member_->Step(send_report).ok()) Join();
    }
  }

  // The model's pass alone.
  PassResult RunPlan(const StepPlan& plan, ExpertExchange& exchange) const {
    StepGraphs graphs(engine->backend(), exchange, engine->max_step_tokens());
    const StepHeader header{.token_count = std::ssize(plan.tokens)};
    std::vector<PassResult> passes;
    EXPECT_TRUE(IsOk(engine->runner().QueueStep(plan, 0, {&header, 1}, graphs, passes)));
    return passes.front();
  }

  Script script;
  int steps_ahead = 0;  // that were running when the one before was reported

 private:
  const Kind kind_;
  checkpoint::DraftCheckpoint files_;
  StepWatch watch_;
  Inbox inbox_;

 public:
  std::unique_ptr<Engine> engine;

 private:
  std::unique_ptr<GroupMember> member_;
};

}  // namespace conclave::worker::scripted
