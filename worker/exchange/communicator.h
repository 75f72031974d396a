// The host-side link between the ranks of one group, for one epoch.
#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace conclave::worker {

// What each rank tells the others at the start of a step.
struct StepHeader {
  uint64_t incarnation = 0;
  uint64_t epoch = 0;
  uint64_t step = 0;
  int64_t token_count = 0;
  int64_t drafting = 0;      // how many of its sequences may draft after the step
  int64_t prefill_work = 0;  // see PrefillWork
  // Not 0 if it has no plan, since it must first commit the step that is still running.
  int64_t needs_commit = 0;
  int64_t shallow_count = 0;  // of its tokens, how many skip the model's late layers
};

// One rank's part of an all-to-all with one peer. Both sides must agree on whether each direction
// is empty, and then nothing is sent. `receive` may be larger than what arrives.
struct Transfer {
  std::span<const std::byte> send;
  std::span<std::byte> receive;
};

// Wake and Cancel may be called from any thread; the rest belongs to one. After any error the
// communicator is spent, and it no longer touches the caller's buffers.
class Communicator {
 public:
  virtual ~Communicator() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // What the peers need to reach this rank.
  virtual std::string rendezvous() const = 0;
  // Takes every rank's rendezvous(), in rank order.
  virtual absl::Status Connect(std::span<const std::string> rendezvous) = 0;

  // Waits, with no deadline, until a peer opens the next step (true) or Wake is called (false). A
  // Wake that came earlier counts.
  virtual absl::StatusOr<bool> Sleep() = 0;
  // Opens the next step, and returns every rank's header. They stay valid until the next call.
  virtual absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) = 0;

  // `transfers` is indexed by rank, and the entry for this rank is ignored. Its buffers must stay
  // valid until FinishAllToAll returns.
  virtual absl::Status BeginAllToAll(std::span<const Transfer> transfers) = 0;
  virtual absl::Status FinishAllToAll() = 0;

  // Ends a Sleep. Any other wait for a step only reports to `on_wait`, and goes on.
  virtual void Wake() = 0;
  // Makes the current wait, and every later one, return kCancelled.
  virtual void Cancel() = 0;
};

struct CommunicatorOptions {
  int rank = 0;
  int size = 1;
  // A local address, or a name for one, that the peers can reach.
  std::string address;
  // The deadline of each wait but Sleep.
  std::chrono::milliseconds timeout{};
  // If set, it is told how long the rank has waited, whenever a wait in a step ends or is woken.
  std::function<void(std::chrono::nanoseconds)> on_wait;
};

// For a group of one. It opens no socket.
std::unique_ptr<Communicator> MakeSoloCommunicator();

// Over TCP. The process must ignore SIGPIPE.
absl::StatusOr<std::unique_ptr<Communicator>> MakeGlooCommunicator(
    const CommunicatorOptions& options);

}  // namespace conclave::worker
