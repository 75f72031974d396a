// A membership whose workers are only lists of the messages that they were sent.
#pragma once

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/cluster/membership.h"

namespace conclave::coordinator {

// A layer with no experts is dense.
inline model::ModelDescription ModelWithExperts(const std::vector<int>& experts_by_layer) {
  model::ModelDescription model{{.max_positions = 1000}};
  for (const int experts : experts_by_layer) {
    model::LayerSpec& layer = model.layers.emplace_back();
    if (experts > 0) layer.mlp = model::MoeSpec{.experts = experts};
  }
  return model;
}

struct FakeWorker final : WorkerLink {
  void Send(control::CoordinatorMessage message) override {
    if (message.has_epoch()) epoch = message.epoch();
    if (message.has_preload()) preload = message.preload();
    if (!message.has_peers()) messages.push_back(std::move(message));
  }
  void Close(const absl::Status& /*reason*/) override {}

  std::vector<control::CoordinatorMessage> messages;
  // These two are the latest.
  control::Epoch epoch;
  control::Preload preload;
  int64_t cache_tokens = 4096;
  int step_tokens = 512;
};

class FakeCluster {
 public:
  static constexpr uint64_t kIncarnation = 77;
  static constexpr int kMaxSequences = 3;

  FakeCluster(int rank_count, int group_size, int spare_ranks = 0)
      : workers(rank_count),
        membership(ModelWithExperts({5, 0, 5}), Settings(group_size), {}, rank_count, kIncarnation),
        group_size_(group_size),
        spare_ranks_(spare_ranks) {}

  static control::Hello Hello(int preferred_rank) {
    control::Hello hello;
    hello.set_protocol_version(control::PROTOCOL_VERSION);
    hello.set_preferred_rank(preferred_rank);
    return hello;
  }

  // The worker has a rank, and is still loading.
  void Welcome(int rank) {
    membership.Join(Hello(rank), workers[rank]).value();
    CannotReach(rank, {});
  }

  absl::Status Prepare(int rank) {
    control::Prepared prepared;
    prepared.set_kv_cache_tokens(workers[rank].cache_tokens);
    prepared.set_max_step_tokens(workers[rank].step_tokens);
    prepared.set_spare_ranks(spare_ranks_);
    prepared.set_max_sequences(kMaxSequences);
    return membership.OnPrepared(rank, prepared);
  }

  void Join(int rank) {
    Welcome(rank);
    Prepare(rank).IgnoreError();
  }

  void CannotReach(int rank, const std::vector<int>& peers) {
    control::Heartbeat heartbeat;
    heartbeat.set_probe_address(std::to_string(rank));
    for (const int peer : peers) heartbeat.add_unreachable(std::to_string(peer));
    membership.OnHeartbeat(rank, heartbeat);
  }

  void Loaded(int rank, uint64_t epoch) {
    control::Loaded loaded;
    loaded.set_epoch(epoch);
    loaded.set_rendezvous("address " + std::to_string(rank));
    membership.OnLoaded(rank, loaded);
  }

  void Ready(int rank, uint64_t epoch) {
    control::Ready ready;
    ready.set_epoch(epoch);
    membership.OnReady(rank, ready);
  }

  // Returns how many epochs in a row have failed, or -1 if the message was ignored.
  int Interrupt(int rank, uint64_t epoch, bool cannot_adopt = false) {
    control::Interrupted interrupted;
    interrupted.set_epoch(epoch);
    interrupted.set_cannot_adopt(cannot_adopt);
    return membership.OnInterrupted(rank, interrupted) ? membership.GroupOf(rank).failed_epochs()
                                                       : -1;
  }

  // Answers the rank's latest Preload. Returns false if that was ignored.
  bool Preloaded(int rank, const std::string& failure = "") {
    control::Preloaded preloaded;
    preloaded.set_id(workers[rank].preload.id());
    preloaded.set_failure(failure);
    return membership.OnPreloaded(rank, preloaded);
  }

  // Takes the rank's group through its latest preload and epoch.
  void Settle(int rank) {
    const int first = rank - rank % group_size_;
    for (int peer = first; peer < first + group_size_; ++peer) Preloaded(peer);
    for (int peer = first; peer < first + group_size_; ++peer) Loaded(peer, epoch(peer));
    for (int peer = first; peer < first + group_size_; ++peer) Ready(peer, epoch(peer));
  }

  void Start() {
    for (int rank = 0; rank < membership.rank_count(); ++rank) Join(rank);
    for (int rank = 0; rank < membership.rank_count(); rank += group_size_) Settle(rank);
  }

  // Each rank's, with spaces between them.
  std::string States() const {
    const v1::Cluster cluster = membership.Describe();
    std::string states;
    for (const v1::Rank& rank : cluster.ranks()) states += " " + rank.state();
    return states.substr(1);
  }

  uint64_t epoch(int rank) const { return workers[rank].epoch.number(); }
  const control::CoordinatorMessage& last(int rank) const { return workers[rank].messages.back(); }

  std::deque<FakeWorker> workers;
  Membership membership;

 private:
  static control::EngineSettings Settings(int group_size) {
    control::EngineSettings settings;
    settings.set_expert_parallel_size(group_size);
    settings.set_max_num_seqs(kMaxSequences);
    return settings;
  }

  int group_size_;
  int spare_ranks_;
};

}  // namespace conclave::coordinator
