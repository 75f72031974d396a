#include "coordinator/work_queue.h"

#include <algorithm>
#include <utility>

#include "base/printable.h"
#include "base/status.h"

namespace conclave {
namespace {

// Even an empty request holds on to what is left of its connection or call.
constexpr size_t kLeastChargeBytes = 4 << 10;

}  // namespace

absl::Status WorkQueue::Submit(size_t bytes, std::stop_token abandoned,
                               std::function<EventLoop::Task()> work, EventLoop::Lane lane) {
  size_t& held = bytes > kSmallRequestBytes ? large_bytes_ : small_bytes_;
  if (held >= kBudgetBytes) {
    return ResourceExhausted("{} of requests are waiting to be prepared; try again later",
                             PrintableBytes(kBudgetBytes));
  }
  const size_t charge = std::max(bytes, kLeastChargeBytes);
  held += charge;
  loop_.Offload(
      [&held, charge, abandoned, work = std::move(work)] {
        EventLoop::Task then = abandoned.stop_requested() ? nullptr : work();
        return [&held, charge, abandoned, then = std::move(then)] {
          held -= charge;
          if (!abandoned.stop_requested()) then();
        };
      },
      {.bytes = bytes, .lane = lane, .abandoned = abandoned});
  return absl::OkStatus();
}

}  // namespace conclave
