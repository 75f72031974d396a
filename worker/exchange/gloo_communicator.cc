// Gloo's collectives cannot be interrupted, but a wait on one of its unbound buffers can. So this
// uses only Gloo's transport: a mesh of pairs, and sends and receives on unbound buffers.

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <stdexcept>
#include <thread>
#include <vector>

#include <gloo/common/error.h>
#include <gloo/transport/address.h>
#include <gloo/transport/context.h>
#include <gloo/transport/tcp/device.h>

#include "base/mutex.h"
#include "base/printable.h"
#include "base/status.h"
#include "worker/exchange/communicator.h"

namespace conclave::worker {
namespace {

using Buffer = gloo::transport::UnboundBuffer;
using Deadline = std::chrono::steady_clock::time_point;

// Messages on one slot of a pair arrive in order, so two slots are enough.
constexpr uint64_t kHeaderSlot = 1;
constexpr uint64_t kDataSlot = 2;

// Gloo has no endless wait, and closes the mesh when one times out.
constexpr std::chrono::hours kSleepTimeout{24 * 365 * 50};

// Never 0 or less, some of which Gloo reads as special values.
std::chrono::milliseconds TimeUntil(Deadline deadline) {
  const auto left = deadline - std::chrono::steady_clock::now();
  return std::max(std::chrono::ceil<std::chrono::milliseconds>(left), std::chrono::milliseconds(1));
}

// Gloo's event thread spins while another thread holds a pair's lock. If it is woken in a way that
// preempts that thread, it spins for a whole time slice. SCHED_BATCH never preempts on waking, and
// a new thread inherits it from the one that starts it.
std::shared_ptr<gloo::transport::Device> StartGlooDevice(const std::string& address) {
  std::shared_ptr<gloo::transport::Device> device;
  std::exception_ptr failure;
  std::thread([&] {
    const sched_param no_priority{};
    sched_setscheduler(0, SCHED_BATCH, &no_priority);
    try {
      device = gloo::transport::tcp::CreateDevice(address.c_str());
    } catch (...) {
      failure = std::current_exception();
    }
  }).join();
  if (failure) std::rethrow_exception(failure);
  return device;
}

class GlooCommunicator final : public Communicator {
 public:
  // Throws if it cannot listen.
  explicit GlooCommunicator(const CommunicatorOptions& options)
      : options_(options),
        device_(StartGlooDevice(options.address)),
        mesh_(device_->createContext(options.rank, options.size)),
        arriving_(options.size),
        agreed_(options.size) {
    mesh_->setTimeout(options.timeout);
    for (int peer = 0; peer < size(); ++peer) {
      if (peer != rank()) peers_.push_back(peer);
    }
    // The rendezvous is the address at which this rank awaits each peer, all of one length.
    for (const int peer : peers_) {
      const std::vector<char> address = mesh_->createPair(peer)->address().bytes();
      rendezvous_.append(address.begin(), address.end());
    }
    own_header_ = mesh_->createUnboundBuffer(&agreed_[rank()], sizeof(StepHeader));
    peer_headers_ = mesh_->createUnboundBuffer(arriving_.data(), size() * sizeof(StepHeader));
  }

  ~GlooCommunicator() override { ClosePairs(); }

  int rank() const override { return options_.rank; }
  int size() const override { return options_.size; }
  std::string rendezvous() const override { return rendezvous_; }

  absl::Status Connect(std::span<const std::string> rendezvous) override {
    CONCLAVE_CHECK(std::ssize(rendezvous) == size());
    const size_t length = rendezvous_.size() / peers_.size();
    connecting_ = true;
    const absl::Status status = Guarded([&] {
      for (const int peer : peers_) {
        if (rendezvous[peer].size() != rendezvous_.size()) {
          throw std::runtime_error("a peer was built with another version of Gloo");
        }
        const char* address = &rendezvous[peer][(rank() < peer ? rank() : rank() - 1) * length];
        mesh_->getPair(peer)->connect({address, address + length});
      }
      ExpectHeaders();
    });
    connecting_ = false;
    return status;
  }

  absl::StatusOr<bool> Sleep() override {
    RETURN_IF_ERROR(Guarded([&] {
      if (headers_arrived_ == 0 && peer_headers_->waitRecv(kSleepTimeout)) ++headers_arrived_;
    }));
    return headers_arrived_ > 0;
  }

  absl::StatusOr<std::span<const StepHeader>> ExchangeHeaders(const StepHeader& own) override {
    RETURN_IF_ERROR(Guarded([&] {
      agreed_[rank()] = own;
      for (const int peer : peers_) own_header_->send(peer, kHeaderSlot);
      const Deadline deadline = NewDeadline();
      for (; headers_arrived_ < peers_.size(); ++headers_arrived_) {
        if (!AwaitReceive(*peer_headers_, deadline)) return;
      }
      for (const int peer : peers_) {
        if (!AwaitSend(*own_header_, deadline)) return;
        agreed_[peer] = arriving_[peer];
      }
      ExpectHeaders();
    }));
    return std::span<const StepHeader>(agreed_);
  }

  absl::Status BeginAllToAll(std::span<const Transfer> transfers) override {
    return Guarded([&] {
      const Lock lock(mutex_);
      for (const int peer : peers_) {
        const auto [send, receive] = transfers[peer];
        if (!receive.empty()) Wrap(receive, receives_).recv(peer, kDataSlot);
        if (!send.empty()) Wrap(send, sends_).send(peer, kDataSlot);
      }
    });
  }

  absl::Status FinishAllToAll() override {
    return Guarded([&] {
      const Deadline deadline = NewDeadline();
      for (const std::unique_ptr<Buffer>& buffer : receives_) {
        if (!AwaitReceive(*buffer, deadline)) return;
      }
      for (const std::unique_ptr<Buffer>& buffer : sends_) {
        if (!AwaitSend(*buffer, deadline)) return;
      }
      const Lock lock(mutex_);
      receives_.clear();
      sends_.clear();
    });
  }

  // An abort stays pending until a wait consumes it, so neither of these can be missed.
  void Wake() override {
    own_header_->abortWaitSend();
    peer_headers_->abortWaitRecv();
    const Lock lock(mutex_);
    for (const std::unique_ptr<Buffer>& buffer : receives_) buffer->abortWaitRecv();
    for (const std::unique_ptr<Buffer>& buffer : sends_) buffer->abortWaitSend();
  }

  void Cancel() override {
    cancelled_ = true;
    // Only closing a pair ends a wait for it to connect.
    if (connecting_) ClosePairs();
    Wake();
  }

 private:
  Deadline NewDeadline() const { return std::chrono::steady_clock::now() + options_.timeout; }

  // These return false once the communicator is cancelled, and throw at the deadline.
  bool AwaitReceive(Buffer& buffer, Deadline deadline) {
    return Await([&] { return buffer.waitRecv(TimeUntil(deadline)); });
  }
  bool AwaitSend(Buffer& buffer, Deadline deadline) {
    return Await([&] { return buffer.waitSend(TimeUntil(deadline)); });
  }

  template <typename Wait>
  bool Await(const Wait& wait) {
    for (bool done = false; !done;) {
      if (cancelled_) return false;
      const auto start = std::chrono::steady_clock::now();
      done = wait();
      if (options_.on_wait) options_.on_wait(std::chrono::steady_clock::now() - start);
    }
    return true;
  }

  // Runs calls into Gloo, which reports failure by throwing. `calls` returns early once cancelled.
  template <typename Calls>
  absl::Status Guarded(const Calls& calls) {
    if (failure_.ok() && !cancelled_) {
      try {
        calls();
      } catch (const std::exception& error) {
        failure_ = Unavailable("the exchange between ranks failed: {}", Printable(error.what()));
      }
    }
    if (cancelled_) failure_ = Cancelled("the epoch ended");
    // Until its pairs are closed, Gloo may still write to a buffer that was posted.
    if (!failure_.ok()) ClosePairs();
    return failure_;
  }

  // The next step's headers are always expected, so that the first to arrive can end a Sleep.
  void ExpectHeaders() {
    headers_arrived_ = 0;
    for (const int peer : peers_) {
      peer_headers_->recv(peer, kHeaderSlot, peer * sizeof(StepHeader), sizeof(StepHeader));
    }
  }

  Buffer& Wrap(std::span<const std::byte> bytes, std::vector<std::unique_ptr<Buffer>>& pending) {
    return *pending.emplace_back(
        mesh_->createUnboundBuffer(const_cast<std::byte*>(bytes.data()), bytes.size()));
  }

  // Pair::close resets the connection, and a peer that accepts one that has been reset aborts on
  // Gloo's event thread. A wait that times out closes every pair in the orderly way.
  void ClosePairs() {
    try {
      mesh_->createUnboundBuffer(nullptr, 0)->waitRecv(std::chrono::milliseconds(1));
    } catch (const gloo::IoException&) {  // NOLINT(bugprone-empty-catch)
    }
  }

  const CommunicatorOptions options_;
  std::vector<int> peers_;
  std::shared_ptr<gloo::transport::Device> device_;
  std::shared_ptr<gloo::transport::Context> mesh_;
  std::string rendezvous_;
  absl::Status failure_;

  std::vector<StepHeader> arriving_;
  std::vector<StepHeader> agreed_;
  size_t headers_arrived_ = 0;
  std::unique_ptr<Buffer> own_header_;
  std::unique_ptr<Buffer> peer_headers_;

  std::atomic<bool> connecting_ = false;
  std::atomic<bool> cancelled_ = false;
  // Held by Wake to read the two lists, and by the owning thread to change them.
  Mutex mutex_;
  std::vector<std::unique_ptr<Buffer>> receives_;
  std::vector<std::unique_ptr<Buffer>> sends_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Communicator>> MakeGlooCommunicator(
    const CommunicatorOptions& options) {
  try {
    return std::make_unique<GlooCommunicator>(options);
  } catch (const std::exception& error) {
    return FailedPrecondition(
        "cannot listen for other ranks at {}; --advertise-address must be an address of this "
        "machine ({})",
        Printable(options.address), Printable(error.what()));
  }
}

}  // namespace conclave::worker
