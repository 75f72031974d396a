#include "coordinator/requests/request_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/status.h"

namespace conclave {

RequestTable::RequestTable(Membership& membership, RequestMetrics& metrics, Router router,
                           Options options)
    : membership_(membership),
      metrics_(metrics),
      router_(std::move(router)),
      options_(options),
      latest_suspect_(membership.group_count()) {}

RequestId RequestTable::Open(std::string_view name, ReplyHandler on_reply, Clock::time_point now) {
  Request& request = requests_[++last_id_];
  request.name = name;
  request.on_reply = std::move(on_reply);
  request.times.arrival = now;
  request.attempt.set_request(last_id_);
  ++queued_count_;
  return last_id_;
}

void RequestTable::Start(RequestId id, std::unique_ptr<Generation> generation) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  found->second.generation = std::move(generation);
  Assign(found->second, RanksThat(&Membership::TakesRequests));
}

void RequestTable::Fail(RequestId id, const absl::Status& error) {
  if (!requests_.contains(id)) return;
  // One that was refused as invalid is no failure of the server's, and its error may quote it.
  const bool refused = requests_[id].generation == nullptr || absl::IsInvalidArgument(error);
  if (!refused) metrics_.OnFailed();
  Close(id, /*tell_rank=*/true, refused ? "was refused" : "failed")(error);
}

void RequestTable::Cancel(RequestId id) {
  if (!requests_.contains(id)) return;
  metrics_.OnAborted();
  Close(id, /*tell_rank=*/true, "was cancelled");
}

void RequestTable::FailAll(const absl::Status& error) {
  while (!requests_.empty()) Fail(requests_.begin()->first, error);
}

void RequestTable::OnReport(const control::StepReport& report, Clock::time_point now) {
  metrics_.OnStep(report);
  bool suspect_settled = false;
  for (const control::Progress& progress : report.progress()) {
    const auto found = requests_.find(progress.id().request());
    if (found == requests_.end()) continue;
    Request& request = found->second;
    if (!request.rank || request.attempt.attempt() != progress.id().attempt()) continue;
    if (!request.times.scheduled) {
      const Clock::time_point step_start = now - std::chrono::microseconds(report.microseconds());
      request.times.scheduled = std::max(request.times.arrival, step_start);
      --queued_count_;
    }
    request.begun = true;
    const bool was_suspect = request.suspicion.suspect();
    Advance(request, progress, now);
    suspect_settled |= was_suspect && !IsRunningSuspect(progress.id().request());
  }
  if (suspect_settled) AssignSuspects();
}

bool RequestTable::IsRunningSuspect(RequestId id) const {
  const auto found = requests_.find(id);
  return found != requests_.end() && found->second.suspicion.suspect() && found->second.rank;
}

void RequestTable::AssignSuspects() {
  const Candidates open = RanksThat(&Membership::TakesRequests);
  for (auto& [id, request] : requests_) {
    if (request.rank || !request.suspicion.suspect()) continue;
    Assign(request, open);
    if (!request.rank) return;
  }
}

void RequestTable::Advance(Request& request, const control::Progress& progress,
                           Clock::time_point now) {
  const RequestId id = request.attempt.request();
  request.stranded_for = {};
  request.suspicion.OnTokens(progress.tokens_size());
  absl::StatusOr<std::optional<v1::GenerateReply>> advanced = request.generation->Advance(progress);
  if (!advanced.ok()) return Fail(id, advanced.status());
  if (!advanced->has_value()) return;

  v1::GenerateReply& reply = **advanced;
  metrics_.OnReply(reply, now, request.times);
  if (reply.finish_reason() == v1::FINISH_REASON_UNSPECIFIED) {
    // A copy, because the handler may cancel its own request.
    const ReplyHandler on_reply = request.on_reply;
    return on_reply(std::move(reply));
  }
  metrics_.OnFinished(reply, request.generation->max_tokens(), request.times);
  // Only the coordinator sees stop strings.
  const bool rank_goes_on = progress.finish_reason() == v1::FINISH_REASON_UNSPECIFIED;
  Close(id, rank_goes_on, "finished")(std::move(reply));
}

void RequestTable::OnRankLost(int rank, bool died_at_work) {
  router_.ForgetCache(rank);
  std::vector<RequestId> guilty;
  std::vector<BatchBound> batches = BoundBatches();
  for (auto& [id, request] : requests_) {
    if (!request.rank || membership_.GroupIndex(*request.rank) != membership_.GroupIndex(rank)) {
      continue;
    }
    const bool own = request.rank == rank;
    const bool in_batch =
        request.begun || batches[*request.rank].MayAdmit(request.generation->tokens().size());
    if (died_at_work && in_batch) request.suspicion.OnDeath(own);
    if (own || request.suspicion.suspect()) Unassign(request, /*tell_rank=*/!own);
    if (request.suspicion.guilty()) guilty.push_back(id);
  }
  for (const RequestId id : guilty) {
    Abandon(id, Abandonment::kSuspect,
            Internal("ranks kept dying while this request ran, the last being rank {}", rank));
  }
}

std::vector<BatchBound> RequestTable::BoundBatches() const {
  std::vector<int> begun(membership_.rank_count());
  for (const auto& [id, request] : requests_) {
    if (request.rank && request.begun) ++begun[*request.rank];
  }
  std::vector<BatchBound> bounds;
  for (int rank = 0; rank < membership_.rank_count(); ++rank) {
    bounds.emplace_back(membership_.max_num_seqs() - begun[rank],
                        membership_.GroupOf(rank).max_step_tokens());
  }
  return bounds;
}

void RequestTable::Reassign(Clock::time_point now, std::string_view obstacle) {
  const Candidates open = RanksThat(&Membership::TakesRequests);
  const Candidates running = RanksThat(&Membership::CanRun);
  std::vector<RequestId> expired;
  for (auto& [id, request] : requests_) {
    if (!request.generation) continue;
    if (const auto since = std::exchange(request.seen_stranded, std::nullopt)) {
      request.stranded_for += now - *since;
    }
    if (Place(request, open, running)) continue;
    request.seen_stranded = now;
    if (request.stranded_for >= options_.patience && open.empty()) expired.push_back(id);
  }
  for (const RequestId id : expired) {
    Abandon(id, Abandonment::kTimeout, Unavailable("no group of ranks is ready: {}", obstacle));
  }
}

int RequestTable::unassigned_count() const {
  return static_cast<int>(
      std::ranges::count_if(requests_, [](const auto& entry) { return !entry.second.rank; }));
}

bool RequestTable::HasAnyIn(int group) const {
  return std::ranges::any_of(requests_, [&](const auto& entry) {
    return entry.second.rank && membership_.GroupIndex(*entry.second.rank) == group;
  });
}

RequestTable::Candidates RequestTable::RanksThat(bool (Membership::*qualifies)(int) const) const {
  Candidates candidates;
  for (int rank = 0; rank < membership_.rank_count(); ++rank) {
    if ((membership_.*qualifies)(rank))
      candidates.push_back({rank, membership_.cache_tokens(rank)});
  }
  return candidates;
}

bool RequestTable::Place(Request& request, const Candidates& open, const Candidates& running) {
  if (request.rank && membership_.CanRun(*request.rank)) {
    request.suspicion.OnRunning();
    if (open.empty() || membership_.TakesRequests(*request.rank)) return true;
  } else if (request.rank && membership_.seat(*request.rank).member &&
             request.stranded_for < kLongestStay) {
    return false;
  }
  // A group that is draining finishes what has begun, and begins nothing.
  const Candidates& candidates = open.empty() && request.attempt.attempt() > 0 ? running : open;
  if (candidates.empty()) return false;
  Unassign(request, /*tell_rank=*/true);
  Assign(request, candidates);
  return true;
}

void RequestTable::Assign(Request& request, Candidates candidates) {
  if (request.suspicion.suspect()) {
    std::erase_if(candidates, [&](const Router::Candidate& candidate) {
      const int group = membership_.GroupIndex(candidate.rank);
      const RequestId other = latest_suspect_[group];
      return IsRunningSuspect(other) && membership_.GroupIndex(*requests_.at(other).rank) == group;
    });
  }
  if (candidates.empty()) return;

  request.rank =
      router_.Assign(request.generation->cache_scope(), request.generation->tokens(), candidates);
  request.begun = false;
  request.suspicion.OnRunning();
  if (request.suspicion.suspect()) {
    latest_suspect_[membership_.GroupIndex(*request.rank)] = request.attempt.request();
  }
  if (request.attempt.attempt() > 0) {
    metrics_.OnResumed();
    const LogScope scope({request.rank, request.name});
    spdlog::info("request {} resumes on rank {}, after {} tokens of output", request.name,
                 *request.rank, request.generation->usage().completion_tokens());
  }
  request.attempt.set_attempt(request.attempt.attempt() + 1);
  control::CoordinatorMessage message;
  *message.mutable_submit() = request.generation->BeginAttempt(request.attempt);
  membership_.Send(*request.rank, std::move(message));
}

void RequestTable::Unassign(Request& request, bool tell_rank) {
  const std::optional<int> rank = std::exchange(request.rank, std::nullopt);
  if (!rank) return;
  router_.Finish(*rank);
  if (!tell_rank) return;
  control::CoordinatorMessage message;
  *message.mutable_abort()->mutable_id() = request.attempt;
  membership_.Send(*rank, std::move(message));
}

void RequestTable::Abandon(RequestId id, Abandonment why, const absl::Status& error) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  {
    const LogScope scope({found->second.rank, found->second.name});
    spdlog::warn("request {} is given up: {}", found->second.name, Message(error));
  }
  metrics_.OnAbandoned(why);
  Fail(id, error);
}

ReplyHandler RequestTable::Close(RequestId id, bool tell_rank, std::string_view outcome) {
  auto entry = requests_.extract(id);
  Request& request = entry.mapped();
  if (options_.log_ends) {
    const v1::Usage usage = request.generation ? request.generation->usage() : v1::Usage();
    const LogScope scope({request.rank, request.name});
    spdlog::info("request {} {}, with {} tokens of prompt and {} of output", request.name, outcome,
                 usage.prompt_tokens(), usage.completion_tokens());
  }
  if (!request.times.scheduled) --queued_count_;
  Unassign(request, tell_rank);
  return std::move(request.on_reply);
}

}  // namespace conclave
