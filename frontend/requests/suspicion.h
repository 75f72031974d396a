// Tells a request that kills workers from the ones that were only there.
#pragma once

#include <deque>
#include <optional>
#include <span>
#include <vector>

#include <absl/container/btree_set.h>

#include "frontend/api/inference.h"

namespace conclave::frontend {

// A death counts against every request in the group's step, since a row can kill the rank of
// its expert as well as its own. A culprit never gets past the row that kills, so deaths add up
// only while a request gets no further than where the first of them found it.
class Suspicion {
 public:
  // A worker's last reports die with it, so fewer tokens past that place prove nothing.
  static constexpr int kTokensThatClear = 8;

  // The request is on a rank whose group steps.
  void OnRunning() { exposed_ = true; }
  void OnNewAttempt();
  // Its rank has computed so many of its tokens, in the prompt or after it.
  void OnProgress(int computed);
  // Counts only if the request has run since the previous death, and returns whether it did.
  bool OnDeath();

  int deaths() const { return deaths_; }
  bool suspect() const { return deaths_ >= 2; }
  // After three deaths, or up to five if it advanced between them, though only on its way back.
  bool guilty() const { return 2 * deaths_ - retraced_deaths_ >= 6; }
  // Whether its next step may be the one that kills, as far as is known.
  bool IsNearThePlace(int step_tokens) const;

 private:
  bool exposed_ = false;
  int deaths_ = 0;
  int retraced_deaths_ = 0;
  int computed_ = 0;                // in this attempt
  std::optional<int> survived_at_;  // the same, at the latest death
  int place_ = 0;
  bool retraced_ = false;  // since the previous death, it has recomputed tokens before the place
};

// Finds a culprit among n suspects in log n deaths: after each, half of those that ran are held
// back until the others have been cleared or narrowed down.
class Trial {
 public:
  struct Suspect {
    RequestId id = 0;
    Suspicion suspicion;
  };

  // These two take the suspects that were in a fatal step, oldest first. A culprit is guilty, and
  // has been through at least two deaths without any of the others.
  static std::optional<RequestId> FindCulprit(std::span<const Suspect> suspects);
  // Returns those to hold back: half of those with the most deaths, and all with fewer.
  std::vector<RequestId> Divide(std::vector<Suspect> suspects);
  // Lets the next of them run. Call it once no suspect that runs is still in doubt.
  std::vector<RequestId> Release();
  void Forget(RequestId id) { held_.erase(id); }

  bool Holds(RequestId id) const { return held_.contains(id); }
  bool holds_any() const { return !held_.empty(); }

 private:
  std::deque<std::vector<RequestId>> halves_;  // the latest first
  absl::btree_set<RequestId> held_;
};

}  // namespace conclave::frontend
