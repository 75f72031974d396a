#include "frontend/requests/request_table.h"

#include <algorithm>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/status.h"

namespace conclave::frontend {
namespace {

// A rank names a request in this way before a step, unless the request was in the one before.
bool OnlyAnnounces(const control::Progress& progress) {
  return progress.computed() == 0 && progress.tokens().empty() && progress.error().empty() &&
         progress.prompt_logprobs().empty() && !progress.has_cached_tokens();
}

}  // namespace

std::string RequestTable::Request::Title() const {
  return standing.trace_id.empty() ? name : fmt::format("{} of trace {}", name, standing.trace_id);
}

RequestTable::RequestTable(const Ranks& ranks, RequestMetrics& metrics, Router router,
                           Options options)
    : ranks_(ranks), metrics_(metrics), router_(std::move(router)), options_(options) {}

RequestId RequestTable::Open(std::string_view name, Standing standing, ReplyHandler on_reply,
                             Clock::time_point now) {
  Request& request = requests_[++last_id_];
  request.name = name;
  request.standing = std::move(standing);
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
  Assign(found->second, RoomyEnough(found->second, RanksThat(&Ranks::TakesRequests)));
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

RequestTable::Request* RequestTable::FindAttempt(const control::AttemptId& id) {
  const auto found = requests_.find(id.request());
  const bool is_current = found != requests_.end() && found->second.rank &&
                          found->second.attempt.attempt() == id.attempt();
  return is_current ? &found->second : nullptr;
}

void RequestTable::OnReport(int rank, const control::StepReport& report, Clock::time_point now) {
  metrics_.OnStep(report);
  if (report.computed_tokens() > 0) router_.OnStep(rank);
  if (report.has_load()) router_.OnFreeCache(rank, report.load().free_cache_tokens());
  for (const control::AttemptId& id : report.preempted()) {
    if (FindAttempt(id) != nullptr) router_.OnPreempted(id.request());
  }
  for (const control::Progress& progress : report.progress()) {
    Request* request = FindAttempt(progress.id());
    if (request == nullptr) continue;
    if (!request->times.scheduled) {
      const Clock::time_point step_start = now - std::chrono::microseconds(report.microseconds());
      request->times.scheduled = std::max(request->times.arrival, step_start);
      --queued_count_;
    }
    if (OnlyAnnounces(progress)) {
      router_.OnInStep(progress.id().request());
    } else {
      Advance(*request, progress, now);
    }
  }
  ContinueTrial();
  Rebalance(Router::Wait::kForRoom);
}

void RequestTable::OnCacheNews(int rank, const control::CacheNews& news) {
  metrics_.tiers().OnNews(news);
  caches().OnNews(rank, news);
}

void RequestTable::Advance(Request& request, const control::Progress& progress,
                           Clock::time_point now) {
  const RequestId id = request.attempt.request();
  request.stranded_for = {};
  if (progress.has_cached_tokens()) request.times.fetched_tokens = progress.fetched_tokens();
  request.suspicion.OnProgress(progress.computed());
  router_.OnProgress(id, progress.computed(), progress.position() + progress.tokens_size());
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
  std::vector<Trial::Suspect> suspects;
  for (auto& [id, request] : requests_) {
    if (!request.rank || ranks_.GroupIndex(*request.rank) != ranks_.GroupIndex(rank)) {
      continue;
    }
    // The report that freed a slot on the dead rank may have been lost with it.
    const bool own = request.rank == rank;
    const bool in_step =
        own ? !router_.IsPassedOver(id) : router_.MayBeInStep(id, SlotsOf(*request.rank));
    if (died_at_work && in_step && request.suspicion.OnDeath() && request.suspicion.suspect()) {
      suspects.push_back({id, request.suspicion});
    }
    if (own) Unassign(request, /*tell_rank=*/false);
  }
  router_.ForgetCache(rank);
  Judge(std::move(suspects), rank);
}

void RequestTable::Judge(std::vector<Trial::Suspect> suspects, int dead_rank) {
  if (const std::optional<RequestId> culprit = Trial::FindCulprit(suspects)) {
    return Abandon(
        *culprit, Abandonment::kSuspect,
        Internal("ranks kept dying while this request ran, the last being rank {}", dead_rank));
  }
  for (const Trial::Suspect& suspect : suspects) on_trial_.insert(suspect.id);
  for (const RequestId id : trial_.Divide(std::move(suspects))) {
    Request& request = requests_.at(id);
    Unassign(request, /*tell_rank=*/true);
    request.seen_stranded.reset();
  }
}

bool RequestTable::IsInDoubt(RequestId id) const {
  const Request& request = requests_.at(id);
  if (!request.rank || !ranks_.CanRun(*request.rank)) return true;
  return router_.MayBeInStep(id, SlotsOf(*request.rank)) &&
         request.suspicion.IsNearThePlace(ranks_.max_step_tokens(*request.rank));
}

void RequestTable::ContinueTrial() {
  if (!trial_.holds_any()) return;
  absl::erase_if(on_trial_, [&](RequestId id) {
    return !requests_.at(id).suspicion.suspect() || trial_.Holds(id);
  });
  if (std::ranges::any_of(on_trial_, [&](RequestId id) { return IsInDoubt(id); })) return;
  const Candidates open = RanksThat(&Ranks::TakesRequests);
  for (const RequestId id : trial_.Release()) {
    on_trial_.insert(id);
    Request& request = requests_.at(id);
    Resume(request, RoomyEnough(request, open));
  }
}

void RequestTable::Rebalance(Router::Wait wait) {
  if (!router_.has_waiting()) return;
  const Candidates open = RanksThat(&Ranks::TakesRequests);
  for (const RequestId id : router_.FindWaiting(open, wait)) {
    Request& request = requests_.at(id);
    const Candidates better = RoomyEnough(request, router_.FindBetter(id, open));
    if (better.empty()) continue;
    Unassign(request, /*tell_rank=*/true);
    Assign(request, better);
  }
}

int RequestTable::SlotsOf(int rank) const {
  return std::min(ranks_.max_sequences(rank), ranks_.max_step_tokens(rank));
}

void RequestTable::Reassign(Clock::time_point now, std::string_view obstacle) {
  const Candidates open = RanksThat(&Ranks::TakesRequests);
  const Candidates running = RanksThat(&Ranks::CanRun);
  std::vector<RequestId> expired;
  for (auto& [id, request] : requests_) {
    if (!request.generation || trial_.Holds(id)) continue;
    if (const auto since = std::exchange(request.seen_stranded, std::nullopt)) {
      request.stranded_for += now - *since;
    }
    if (Place(request, open, running)) continue;
    request.seen_stranded = now;
    if (request.stranded_for >= options_.patience && RoomyEnough(request, open).empty())
      expired.push_back(id);
  }
  for (const RequestId id : expired) {
    Abandon(id, Abandonment::kTimeout,
            Unavailable("no expert-parallel group is ready: {}", obstacle));
  }
  ContinueTrial();
  Rebalance(Router::Wait::kForRoomOrPrefill);
}

int RequestTable::unassigned_count() const {
  return static_cast<int>(
      std::ranges::count_if(requests_, [](const auto& entry) { return !entry.second.rank; }));
}

bool RequestTable::HasAnyIn(int group) const {
  return std::ranges::any_of(requests_, [&](const auto& entry) {
    return entry.second.rank && ranks_.GroupIndex(*entry.second.rank) == group;
  });
}

RequestTable::Candidates RequestTable::RanksThat(bool (Ranks::*qualifies)(int) const) const {
  Candidates candidates;
  for (int rank = 0; rank < ranks_.rank_count(); ++rank) {
    if ((ranks_.*qualifies)(rank)) {
      candidates.push_back({.rank = rank,
                            .cache_tokens = ranks_.cache_tokens(rank),
                            .slots = SlotsOf(rank),
                            .step_tokens = ranks_.max_step_tokens(rank)});
    }
  }
  return candidates;
}

RequestTable::Candidates RequestTable::RoomyEnough(const Request& request, Candidates candidates) {
  const Generation& generation = *request.generation;
  const int64_t longest = int64_t{generation.usage().prompt_tokens()} + generation.max_tokens();
  std::erase_if(candidates,
                [&](const Router::Candidate& some) { return some.cache_tokens < longest; });
  return candidates;
}

bool RequestTable::Place(Request& request, const Candidates& open, const Candidates& running) {
  if (request.rank && ranks_.CanRun(*request.rank)) {
    request.suspicion.OnRunning();
    if (open.empty() || ranks_.TakesRequests(*request.rank)) return true;
  } else if (request.rank && ranks_.IsMember(*request.rank) &&
             request.stranded_for < kLongestStay) {
    return false;
  }
  // A group that is draining finishes what has begun, and begins nothing.
  const Candidates candidates =
      RoomyEnough(request, open.empty() && request.attempt.attempt() > 0 ? running : open);
  if (candidates.empty()) return request.rank && ranks_.CanRun(*request.rank);
  Unassign(request, /*tell_rank=*/true);
  Resume(request, candidates);
  return true;
}

Router::Job RequestTable::JobOf(const Request& request) {
  const Generation& generation = *request.generation;
  return {.id = request.attempt.request(),
          .call = request.standing.call,
          .priority = request.standing.priority,
          .length = static_cast<int>(generation.tokens().size()),
          .prefixes = generation.prompt_blocks(),
          .output_left = generation.max_tokens() - generation.usage().completion_tokens()};
}

void RequestTable::Resume(Request& request, const Candidates& candidates) {
  Assign(request, candidates);
  if (!request.rank || request.attempt.attempt() == 1) return;
  metrics_.OnResumed();
  const LogScope scope(request.log_context());
  spdlog::info("request {} resumes on rank {}, after {} tokens of output", request.Title(),
               *request.rank, request.generation->usage().completion_tokens());
}

void RequestTable::Assign(Request& request, const Candidates& candidates) {
  if (candidates.empty()) return;
  request.rank = router_.Assign(JobOf(request), candidates);
  request.suspicion.OnNewAttempt();
  request.suspicion.OnRunning();
  request.attempt.set_attempt(request.attempt.attempt() + 1);
  control::CoordinatorMessage message;
  control::Submit& submit = *message.mutable_submit() =
      request.generation->BeginAttempt(request.attempt);
  submit.set_call(request.standing.call);
  submit.set_priority(request.standing.priority);
  ranks_.Send(*request.rank, std::move(message));
}

void RequestTable::Unassign(Request& request, bool tell_rank) {
  const std::optional<int> rank = std::exchange(request.rank, std::nullopt);
  if (!rank) return;
  router_.Finish(request.attempt.request());
  if (!tell_rank) return;
  control::CoordinatorMessage message;
  *message.mutable_abort()->mutable_id() = request.attempt;
  ranks_.Send(*rank, std::move(message));
}

void RequestTable::Abandon(RequestId id, Abandonment why, const absl::Status& error) {
  const auto found = requests_.find(id);
  if (found == requests_.end()) return;
  {
    const LogScope scope(found->second.log_context());
    spdlog::warn("request {} is given up: {}", found->second.Title(), Message(error));
  }
  metrics_.OnAbandoned(why);
  Fail(id, error);
}

ReplyHandler RequestTable::Close(RequestId id, bool tell_rank, std::string_view outcome) {
  auto entry = requests_.extract(id);
  Request& request = entry.mapped();
  if (options_.log_ends) {
    const v1::Usage usage = request.generation ? request.generation->usage() : v1::Usage();
    const LogScope scope(request.log_context());
    spdlog::info("request {} {}, with {} tokens of prompt and {} of output", request.Title(),
                 outcome, usage.prompt_tokens(), usage.completion_tokens());
  }
  if (!request.times.scheduled) --queued_count_;
  trial_.Forget(id);
  on_trial_.erase(id);
  Unassign(request, tell_rank);
  return std::move(request.on_reply);
}

}  // namespace conclave::frontend
