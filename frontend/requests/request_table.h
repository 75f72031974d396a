// Every open request, and the rank that runs it. It touches no socket or clock.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/container/btree_set.h>
#include <absl/status/status.h>

#include "base/log_context.h"
#include "frontend/api/cluster.h"
#include "frontend/api/inference.h"
#include "frontend/metrics/request_metrics.h"
#include "frontend/requests/generation.h"
#include "frontend/requests/router.h"
#include "frontend/requests/suspicion.h"

namespace conclave::frontend {

// How long a request stays with its cache while its group is mended, if another group could run it.
inline constexpr std::chrono::seconds kLongestStay{5};

// The table keeps each request's tokens, so any rank can take a request over. A reply handler may
// call Cancel, and nothing else of the table's.
class RequestTable {
 public:
  struct Options {
    // A request fails once no group has been able to run it for this long, in all, since it last
    // advanced. A group that connects and breaks again and again cannot hold it for ever.
    Clock::duration patience{};
    bool log_ends = false;
  };

  // What the choices of a call have in common.
  struct Standing {
    uint64_t call = 0;
    int64_t priority = 0;
    std::string trace_id;  // may be empty
  };

  RequestTable(const Ranks& ranks, RequestMetrics& metrics, Router router, Options options);

  // Takes in a request that is still being prepared. Start or Fail must follow. `name` is for the
  // log, and must be printable.
  RequestId Open(std::string_view name, Standing standing, ReplyHandler on_reply,
                 Clock::time_point now);
  // These three do nothing if the request has ended.
  void Start(RequestId id, std::unique_ptr<Generation> generation);
  void Fail(RequestId id, const absl::Status& error);
  void Cancel(RequestId id);
  void FailAll(const absl::Status& error);

  void OnReport(int rank, const control::StepReport& report, Clock::time_point now);
  void OnCacheNews(int rank, const control::CacheNews& news);
  // The rank is leaving, and its requests need another. If it `died_at_work`, one of its group's
  // requests may be the cause.
  void OnRankLost(int rank, bool died_at_work);
  // Moves the requests that should be on another rank, and fails those that have waited too long
  // for one, naming the `obstacle`. Call it after any change of the membership, and now and then.
  void Reassign(Clock::time_point now, std::string_view obstacle);

  CacheDirectory& caches() { return router_.caches(); }
  RequestMetrics& metrics() const { return metrics_; }
  int unassigned_count() const;
  int assigned_count(int rank) const { return router_.jobs_on(rank); }
  // Those that have not yet been in a step.
  int queued_count() const { return queued_count_; }
  bool HasAnyIn(int group) const;

 private:
  struct Request {
    std::string name;
    Standing standing;
    ReplyHandler on_reply;
    RequestTimes times;
    std::unique_ptr<Generation> generation;  // null while it is being prepared
    control::AttemptId attempt;
    std::optional<int> rank;
    // Since it last advanced: the time in which no group could run it, and when that was last seen.
    Clock::duration stranded_for{};
    std::optional<Clock::time_point> seen_stranded;
    Suspicion suspicion;

    LogContext log_context() const { return {rank, name, standing.trace_id}; }
    // Its name, and its trace if it has one.
    std::string Title() const;
  };
  using Candidates = std::vector<Router::Candidate>;

  Candidates RanksThat(bool (Ranks::*qualifies)(int) const) const;
  // Those whose caches could hold the request alone. A rank that joined after it was accepted may
  // have lowered the context.
  static Candidates RoomyEnough(const Request& request, Candidates candidates);
  // Moves the request if it should be elsewhere. Returns false if nothing can run it.
  bool Place(Request& request, const Candidates& open, const Candidates& running);
  static Router::Job JobOf(const Request& request);
  // Null if the attempt is no longer the request's.
  Request* FindAttempt(const control::AttemptId& id);
  // Gives the request to one of the candidates, if there are any.
  void Assign(Request& request, const Candidates& candidates);
  // The same, for one that may have lost its rank.
  void Resume(Request& request, const Candidates& candidates);
  // Moves requests that wait to ranks on which they need not.
  void Rebalance(Router::Wait wait);

  int SlotsOf(int rank) const;
  // Convicts one of the suspects of a fatal step, or holds some of them back.
  void Judge(std::vector<Trial::Suspect> suspects, int dead_rank);
  bool IsInDoubt(RequestId id) const;
  // Lets the next suspects run, if their forerunners have been cleared or have ended.
  void ContinueTrial();

  // Takes the request from its rank, if it has one, and tells the rank unless it knows.
  void Unassign(Request& request, bool tell_rank);
  void Advance(Request& request, const control::Progress& progress, Clock::time_point now);
  void Abandon(RequestId id, Abandonment why, const absl::Status& error);
  // Removes the request, and returns its handler.
  ReplyHandler Close(RequestId id, bool tell_rank, std::string_view outcome);

  const Ranks& ranks_;
  RequestMetrics& metrics_;
  Router router_;
  Options options_;
  std::map<RequestId, Request> requests_;  // ordered, so that the oldest are resumed first
  Trial trial_;
  // The suspects that the trial does not hold. Some may since have been cleared.
  absl::btree_set<RequestId> on_trial_;
  RequestId last_id_ = 0;
  int queued_count_ = 0;
};

}  // namespace conclave::frontend
