// Work for a client's request that is done off the event loop, and the memory that goes with it.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <new>
#include <utility>

#include <absl/status/statusor.h>

#include "base/memory_budget.h"
#include "net/event_loop.h"

namespace conclave::frontend {

// Protobuf's own figure leaves out what the allocator adds to each object.
size_t BytesOfMessage(const auto& message) { return message.SpaceUsedLong() / 4 * 5; }

// A limit on the process may leave it less than the budget. Most of a request's memory is asked for
// in its work, where running out need end only that request.
template <typename Result>
absl::StatusOr<Result> WhileMemoryLasts(const std::function<absl::StatusOr<Result>()>& work) {
  try {
    return work();
  } catch (const std::bad_alloc&) {
    return absl::ResourceExhaustedError("the server is out of memory; try again later");
  }
}

// As EventLoop::Offload, with `work` charged to the request. If that is refused memory, `then` gets
// the refusal, whatever the work made of it. Once the terms say that it is abandoned, neither is
// started. `input` counts what the work has captured, until it has had its turn.
template <typename Result>
void WorkOffLoop(net::EventLoop& loop, MemoryCharge input, const net::EventLoop::Terms& terms,
                 std::function<absl::StatusOr<Result>()> work,
                 std::function<void(absl::StatusOr<Result>)> then) {
  // Shared, because a task must be copyable.
  struct Job {
    MemoryCharge input;
    std::function<absl::StatusOr<Result>()> work;
    std::function<void(absl::StatusOr<Result>)> then;
    absl::StatusOr<Result> result = absl::CancelledError();
  };
  auto job = std::make_shared<Job>(Job{std::move(input), std::move(work), std::move(then)});
  loop.Offload(
      [job = std::move(job), abandoned = terms.abandoned] {
        if (!abandoned.stop_requested()) {
          const WorkingFor scope(job->input);
          job->result = WhileMemoryLasts(job->work);
          if (absl::Status refusal = job->input.refusal(); !refusal.ok()) job->result = refusal;
        }
        return [job, abandoned] {
          job->work = nullptr;
          job->input.Set(0);
          if (!abandoned.stop_requested()) job->then(std::move(job->result));
        };
      },
      terms);
}

}  // namespace conclave::frontend
