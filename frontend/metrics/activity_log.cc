#include "frontend/metrics/activity_log.h"

#include <utility>

#include <fmt/core.h>

namespace conclave::frontend {

std::optional<std::string> ActivityLog::NextLine(const Activity& activity, Time now) {
  const Activity before = std::exchange(last_, activity);
  const double seconds =
      std::chrono::duration<double>(now - std::exchange(last_time_, now)).count();
  const auto gain = [&](double Activity::* total) { return activity.*total - before.*total; };

  const bool busy = activity.running + activity.waiting > 0 ||
                    gain(&Activity::generated_tokens) + gain(&Activity::finished) > 0 ||
                    gain(&Activity::shed) > 0;
  if (!std::exchange(was_busy_, busy) && !busy) return std::nullopt;

  std::string line = fmt::format(
      "Avg prompt throughput: {:.1f} tokens/s, Avg generation throughput: {:.1f} tokens/s, "
      "Running: {} reqs, Waiting: {} reqs, Finished: {:.0f} reqs",
      gain(&Activity::computed_prompt_tokens) / seconds,
      gain(&Activity::generated_tokens) / seconds, activity.running, activity.waiting,
      gain(&Activity::finished));
  if (const double shed = gain(&Activity::shed); shed > 0) {
    line += fmt::format(", Shed: {:.0f} reqs", shed);
  }
  if (const double preemptions = gain(&Activity::preemptions); preemptions > 0) {
    line += fmt::format(", Preemptions: {:.0f}", preemptions);
  }
  line += fmt::format(", KV cache usage: {:.1f}%", 100 * activity.cache_usage);
  if (const double queries = gain(&Activity::prefix_queries); queries > 0) {
    line += fmt::format(", Prefix cache hit rate: {:.1f}%",
                        100 * gain(&Activity::prefix_hits) / queries);
  }
  if (const double drafted = gain(&Activity::drafted_tokens); drafted > 0) {
    line += fmt::format(", Avg Draft acceptance rate: {:.1f}%",
                        100 * gain(&Activity::accepted_drafts) / drafted);
  }
  return line;
}

}  // namespace conclave::frontend
