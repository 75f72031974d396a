#include "grammar/work_limit.h"

#include <cstdint>
#include <ctime>
#include <exception>
#include <new>
#include <optional>
#include <string_view>

#include "base/printable.h"
#include "base/status.h"
#include "grammar/xgrammar/xgrammar_hooks.h"

namespace conclave::grammar {
namespace {

// Half of the smallest stack that a thread gets by default.
constexpr uintptr_t kMaxStackBytes = 1 << 20;
// Reading the clock is a system call, and progress is reported every few nanoseconds.
constexpr uint32_t kReportsPerLook = 1 << 16;

// It is no std::exception, so XGrammar does not catch it.
struct Stopped {
  absl::Status reason;
};

struct LimitedWork {
  const WorkLimit& limit;
  uintptr_t lowest_frame = 0;
  uint32_t reports = 0;
  std::optional<std::chrono::nanoseconds> deadline;  // set by the first look
};

thread_local LimitedWork* current_run = nullptr;

absl::Status ReasonToStop(LimitedWork& run, uintptr_t frame) {
  if (frame < run.lowest_frame) return InvalidArgument("it is nested too deeply");
  if (run.limit.abandoned && run.limit.abandoned()) return Cancelled("it is no longer wanted");
  const std::chrono::nanoseconds now = ProcessorTimeOfThread();
  if (!run.deadline) run.deadline = now + run.limit.processor_time;
  if (now < *run.deadline) return absl::OkStatus();
  return InvalidArgument("it is too complex, and took over {} s", run.limit.processor_time.count());
}

// Kept apart, so that the common path needs no frame.
[[gnu::noinline]] void Look(LimitedWork& run, uintptr_t frame) {
  const absl::Status reason = ReasonToStop(run, frame);
  if (!reason.ok() && std::uncaught_exceptions() == 0) throw Stopped{reason};
}

// A failed check quotes its own C++ before it explains itself.
std::string Explanation(std::string_view message) {
  constexpr std::string_view kEndOfCondition = ") is false: ";
  const size_t end = message.find(kEndOfCondition);
  if (end != std::string_view::npos && end + kEndOfCondition.size() < message.size()) {
    message.remove_prefix(end + kEndOfCondition.size());
  }
  return Printable(message);
}

}  // namespace

std::chrono::nanoseconds ProcessorTimeOfThread() {
  timespec time{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

void OnXGrammarProgress() {
  LimitedWork* run = current_run;
  if (run == nullptr) return;
  const auto frame = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  if (++run->reports % kReportsPerLook == 0 || frame < run->lowest_frame) Look(*run, frame);
}

void OnXGrammarWarning(const std::string& message) {
  if (current_run != nullptr && current_run->limit.on_warning) {
    current_run->limit.on_warning(message);
  }
}

absl::Status RunLimited(const WorkLimit& limit, const std::function<void()>& work) {
  CONCLAVE_CHECK(current_run == nullptr);
  LimitedWork run{limit, reinterpret_cast<uintptr_t>(__builtin_frame_address(0)) - kMaxStackBytes};
  current_run = &run;
  absl::Status status;
  try {
    work();
  } catch (const Stopped& stopped) {
    status = stopped.reason;
  } catch (const std::bad_alloc&) {
    status = InvalidArgument("it is too complex, and needs too much memory");
  } catch (const std::exception& error) {
    status = InvalidArgument("{}", Explanation(error.what()));
  }
  current_run = nullptr;
  return status;
}

}  // namespace conclave::grammar
