// Who holds each rank, in which group, and whether it can serve. It touches no socket or clock.
#pragma once

#include <cstdint>
#include <deque>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "coordinator/cluster/group.h"
#include "frontend/api/cluster.h"
#include "model/model_description.h"

namespace conclave::coordinator {

// The error for a worker that lost its rank, which tells it to join anew.
absl::Status LostRank(uint64_t epoch, std::string_view how);

// Rank r is seat r % size of group r / size. Groups reconcile after every change but an
// interruption, whose usual cause is a death that is about to be noticed.
class Membership final : public frontend::Ranks {
 public:
  // `rank_count` is a multiple of the settings' expert_parallel_size. `vocabulary` is for the
  // welcome.
  Membership(const model::ModelDescription& model, control::EngineSettings settings,
             control::Deadlines deadlines, int rank_count, uint64_t incarnation,
             std::vector<std::string> vocabulary = {});
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  // Gives the worker a rank and welcomes it. `link` must stay valid until that rank leaves. The
  // rank is the one that it prefers, or else beside others of its host, or else beside the fewest.
  absl::StatusOr<int> Join(const control::Hello& hello, WorkerLink& link);
  // With `awaited`, the rank is kept for a worker that asks for it, and its group waits for that
  // one rather than load its experts.
  void Leave(int rank, bool awaited = false);
  void StopAwaiting();

  // Fails if the worker's cache is too small for a context that is settled.
  absl::Status OnPrepared(int rank, const control::Prepared& prepared);
  // As in Group.
  bool OnHeartbeat(int rank, const control::Heartbeat& heartbeat);
  void OnDraining(int rank);
  void OnLoaded(int rank, const control::Loaded& loaded);
  void OnReady(int rank, const control::Ready& ready);
  bool OnPreloaded(int rank, const control::Preloaded& preloaded);
  bool OnInterrupted(int rank, const control::Interrupted& interrupted);
  void Interrupt(int group) { groups_[group].Interrupt(); }
  void OnLoad(int rank, const control::Load& load);

  // Called now and then. Begins an epoch in each interrupted group, after as many calls as it has
  // had epochs fail in a row.
  void ResumeGroups();
  // Starts the cluster if some group is ready.
  void StartWithReadyGroups();
  // Lets the cluster start with the ranks that it has, even if no group is complete.
  void StopWaitingForAbsentRanks();

  int rank_count() const override { return static_cast<int>(groups_.size()) * group_size(); }
  int group_count() const { return static_cast<int>(groups_.size()); }
  int GroupIndex(int rank) const override { return rank / group_size(); }
  const Group& group(int index) const { return groups_[index]; }
  const Group& GroupOf(int rank) const { return groups_[GroupIndex(rank)]; }
  const Group::Seat& seat(int rank) const { return GroupOf(rank).seat(SeatIndex(rank)); }
  bool IsCutOff(int rank) const { return GroupOf(rank).IsCutOff(SeatIndex(rank)); }

  // By itself the cluster starts once every group is ready. Nothing is served before that.
  bool started() const { return started_; }
  int ready_group_count() const;
  bool has_vacancy() const;
  // Whether some rank takes requests.
  bool serving() const;
  bool IsMember(int rank) const override { return seat(rank).member; }
  bool CanRun(int rank) const override;
  bool TakesRequests(int rank) const override {
    return CanRun(rank) && !seat(rank).draining && !GroupOf(rank).draining();
  }
  // Once started: the setting, or else what the model and the smallest cache allow. It is settled
  // when every rank has been prepared. Until then a latecomer may lower it.
  int max_model_len() const override { return max_model_len_; }
  int max_num_seqs() const { return settings_.max_num_seqs(); }
  int64_t cache_tokens(int rank) const override { return seat(rank).prepared->kv_cache_tokens(); }
  int max_sequences(int rank) const override { return seat(rank).prepared->max_sequences(); }
  int max_step_tokens(int rank) const override { return GroupOf(rank).max_step_tokens(); }
  // Such as "rank 2 (host a, pid 7)".
  std::string Name(int rank) const;

  // The rank must be held.
  void Send(int rank, control::CoordinatorMessage message) const override;
  v1::Cluster Describe() const;

 private:
  int group_size() const { return settings_.expert_parallel_size(); }
  int SeatIndex(int rank) const { return rank % group_size(); }
  Group& MutableGroupOf(int rank) { return groups_[GroupIndex(rank)]; }
  absl::Status Admit(const control::Hello& hello) const;
  std::optional<int> ChooseRank(const control::Hello& hello) const;
  void Reconcile(Group& group) const { group.Reconcile(!started_ && waits_for_all_); }
  void StartIfReady();
  void FitContextToCaches();

  control::EngineSettings settings_;
  const control::Deadlines deadlines_;
  const std::vector<std::string> vocabulary_;
  EpochCounter epochs_;
  std::deque<Group> groups_;
  std::vector<int> rests_;  // by group: the calls of ResumeGroups that it still lets pass
  int max_model_len_;
  bool waits_for_all_ = true;
  bool started_ = false;
};

}  // namespace conclave::coordinator
