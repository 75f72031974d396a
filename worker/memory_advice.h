// What to change when a model does not fit. Each piece of advice has been planned, and does fit.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "conclave/control/control.pb.h"
#include "worker/backend/memory_rules.h"
#include "worker/memory_plan.h"

namespace conclave {

// To fit is to have room for the cache that the settings ask for, or else for a modest one.
struct MemoryAdvice {
  struct Change {
    std::vector<std::string> flags;  // names and values in turn
    std::optional<int> more_ranks;   // the size of a group, if the ranks at hand are too few
    int64_t cache_tokens = 0;        // these two are what it comes to
    int step_tokens = 0;
  };

  // From the cheapest: larger groups of the same ranks, more of each card, a smaller cache, an FP8
  // one, no spare ranks, a shorter context, more ranks. Any number of cheap ones go before a dear
  // one.
  std::optional<Change> cheapest;
  // The smallest larger group that fits with no other change.
  std::optional<int> fitting_group;

  // A clause, to follow what does not fit.
  std::string ToString() const;
};

// There are `ranks` in all, in groups of the settings' size.
MemoryAdvice AdviseOnMemory(const MemoryPlanner& planner, const control::EngineSettings& settings,
                            const MemoryRules& rules, int ranks);

}  // namespace conclave
