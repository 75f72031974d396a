// What to change when a model does not fit. Each piece of advice has been planned, and does fit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "conclave/control/control.pb.h"
#include "worker/backend/memory_rules.h"
#include "worker/memory/memory_plan.h"

namespace conclave::worker {

// Whether a plan that fits is of little use all the same: it has had to take very small steps, or
// a cache of a few thousand tokens that nobody asked for.
bool IsCramped(const MemoryPlanner& planner, const MemoryPlan& plan,
               const control::EngineSettings& settings, const MemoryRules& rules);

struct MemoryAdvice {
  struct Change {
    std::vector<std::string> flags;  // names and values in turn
    std::optional<int> group_size;   // if it should be another
    bool needs_more_ranks = false;   // than are at hand, to make one such group
    int64_t cache_tokens = 0;        // these two are what it comes to
    int step_tokens = 0;
  };

  // The cheapest whose plan is not cramped. docs/check.md has the order.
  std::optional<Change> cheapest;
  // The smallest larger group that fits with no other change, and with a cache of some use.
  std::optional<int> fitting_group;

  // A clause, to follow what does not fit.
  std::string ToString() const;
  std::string ForCrampedPlan() const;
};

// There are `ranks` in all, in groups of the settings' size.
MemoryAdvice AdviseOnMemory(const MemoryPlanner& planner, const control::EngineSettings& settings,
                            const MemoryRules& rules, int ranks);

}  // namespace conclave::worker
