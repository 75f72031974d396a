#include "checkpoint/hub/rate_limit.h"

#include <algorithm>
#include <atomic>
#include <thread>

#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

using Clock = std::chrono::steady_clock;
using std::chrono::seconds;

// The hub counts requests in windows of five minutes.
constexpr std::chrono::minutes kMostInAll(11);
constexpr seconds kLongestGuess(60);
constexpr std::chrono::milliseconds kTickInterval(50);

// Connections that are turned away together share one line of the log.
bool IsFirstToWait(seconds duration) {
  static std::atomic<Clock::time_point> announced_until;
  const Clock::time_point now = Clock::now();
  Clock::time_point until = announced_until;
  return now >= until && announced_until.compare_exchange_strong(until, now + duration);
}

}  // namespace

absl::Status Sleep(Clock::duration duration, const Tick& tick) {
  for (const auto end = Clock::now() + duration; Clock::now() < end;) {
    if (tick) RETURN_IF_ERROR(tick());
    std::this_thread::sleep_for(kTickInterval);
  }
  return absl::OkStatus();
}

absl::Status RateLimitWaits::Wait(std::optional<seconds> stated, const Tick& tick) {
  // The hub's figure is rounded.
  const seconds duration = std::max(least_, stated.value_or(seconds(0)) + seconds(1));
  const std::string endpoint = Printable(settings_.endpoint);
  const std::string_view advice =
      settings_.token.empty() ? ". With HF_TOKEN set, the limit is higher" : "";
  if (waited_ + duration > kMostInAll) {
    return absl::DeadlineExceededError(
        fmt::format("{} has a rate limit that lasts over {} minutes. Try again in {} s{}", endpoint,
                    kMostInAll.count(), duration.count(), advice));
  }
  if (IsFirstToWait(duration)) {
    spdlog::warn("Waiting {} s for the rate limit of {}{}", duration.count(), endpoint, advice);
  }
  waited_ += duration;
  least_ = std::min(least_ * 2, kLongestGuess);
  return Sleep(duration, tick);
}

}  // namespace conclave::checkpoint
