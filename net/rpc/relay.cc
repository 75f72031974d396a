#include "net/rpc/relay.h"

#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <functional>
#include <future>
#include <list>
#include <map>
#include <optional>
#include <string>
#include <thread>
#include <utility>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>

#include "base/status.h"
#include "net/rpc/call_screen.h"
#include "net/socket.h"

namespace conclave::net {
namespace {

namespace asio = boost::asio;
using boost::system::error_code;
using std::chrono::steady_clock;

constexpr size_t kRelayReadBytes = 64 << 10;
// The caller's socket, and both ends of the pair.
constexpr int kDescriptorsOfAConnection = 3;
constexpr size_t kMaxStrangers = 1024;
constexpr size_t kMaxCallsOfAllStrangers = 2048;
// Half of gRPC's threads.
constexpr size_t kMaxThreadCalls = 32;
// Closing with unread input would reset a connection, and could cost the caller its last frames.
constexpr std::chrono::seconds kLingerTime{2};
constexpr size_t kLingerBytes = 1 << 20;

class RelayedConnection;
using Connections = std::list<std::shared_ptr<RelayedConnection>>;

struct ThreadCall {
  std::weak_ptr<RelayedConnection> connection;
  uint32_t stream;
};

// What the connections of one port share.
struct Port {
  asio::io_context& context;
  TransportFactory make_transport;
  PortRules rules;
  Relay::Entrance entrance;  // null once the relay stops admitting
  size_t max_strangers;

  // Each connection is in one of these until it is closed. The oldest come first.
  Connections strangers;
  Connections trusted;
  size_t stranger_calls = 0;
  PortLoad load;
  // Those without credentials, the oldest first. Some may have ended.
  std::list<ThreadCall> thread_calls;

  std::atomic<int> backlogs = 0;
  std::atomic<int> undelivered = 0;  // connections that may yet pass on something of gRPC's
};

// Keeps one in a count for as long as it is set.
class Tally {
 public:
  explicit Tally(std::atomic<int>& count) : count_(count) {}
  void Set(bool counted) {
    if (std::exchange(counted_, counted) != counted) count_ += counted ? 1 : -1;
  }

 private:
  std::atomic<int>& count_;
  bool counted_ = false;
};

std::string PeerOf(int socket) {
  asio::ip::tcp::endpoint peer;
  auto size = static_cast<socklen_t>(peer.capacity());
  return getpeername(socket, peer.data(), &size) == 0 ? peer.address().to_string() : "";
}

void LimitStrangers(Port& port);
void LimitThreadCalls(Port& port);

class RelayedConnection : public std::enable_shared_from_this<RelayedConnection> {
 public:
  RelayedConnection(Port& port, int socket, const std::array<int, 2>& pair)
      : port_(port),
        caller_{Socket(port.context, socket), port.make_transport(socket)},
        grpc_{Socket(port.context, pair[0]), MakePlainTransport(pair[0])},
        end_for_grpc_(pair[1]),
        screen_(port.rules, port.load, PeerOf(socket), steady_clock::now(),
                std::bind_front(&RelayedConnection::Refuse, this)) {}

  ~RelayedConnection() { CloseGrpcSide(); }

  void Start() {
    list_ = &port_.strangers;
    place_ = list_->insert(list_->end(), shared_from_this());
    After(caller_, Outcome::kAwaitsReadable, &RelayedConnection::ReadCaller);
  }

  const CallScreen& screen() const { return screen_; }

  void Tick(steady_clock::time_point now) {
    if (deadline_ && now > *deadline_) return Close(absl::StatusCode::kDeadlineExceeded);
    if (phase_ == Phase::kRelaying) Pass(screen_.Tick(now, grpc_.output));
  }

  void Evict(uint32_t stream) {
    screen_.Evict(stream, grpc_.output);
    Pass(absl::OkStatus());
  }

  // The caller must hold it.
  void Close(absl::StatusCode why = absl::StatusCode::kCancelled) {
    if (std::exchange(phase_, Phase::kClosed) == Phase::kClosed) return;
    CloseGrpcSide();
    screen_.Close(why);
    error_code ignored;
    caller_.socket.close(ignored);
    backlog_.Set(false);
    undelivered_.Set(false);
    port_.stranger_calls -= counted_calls_;
    list_->erase(place_);
  }

 private:
  // While it is leaving, gRPC's side is closed, and the caller is sent what is left.
  enum class Phase { kRelaying, kLeaving, kClosed };

  struct Side {
    Socket socket;
    std::unique_ptr<Transport> transport;
    std::string output;
    bool blocked = false;  // a write is due when the socket is ready
    bool paused = false;   // no read is due until the other side has taken its output
  };

  void Refuse(uint32_t stream, const absl::Status& why) {
    const std::shared_ptr<RelayedConnection> self = shared_from_this();
    screen_.Refuse(stream, why, grpc_.output);
    Pass(absl::OkStatus());
  }

  // Waiting even after a read that moved bytes gives other connections their turn.
  void After(Side& side, Outcome outcome, void (RelayedConnection::*next)()) {
    side.socket.async_wait(WaitAfter(outcome), [self = shared_from_this(), next](error_code error) {
      if (!error && self->phase_ != Phase::kClosed) ((*self).*next)();
    });
  }

  static Outcome Write(Side& side) {
    Transfer sent{Outcome::kMoved};
    size_t written = 0;
    while (written < side.output.size() && sent.outcome == Outcome::kMoved) {
      sent = side.transport->Write(std::string_view(side.output).substr(written));
      written += sent.bytes;
    }
    side.output.erase(0, written);
    // An idle connection should hold no buffer.
    if (side.output.empty() && side.output.capacity() > 4096) side.output.shrink_to_fit();
    side.blocked = sent.outcome != Outcome::kMoved && sent.outcome != Outcome::kEnded;
    return sent.outcome;
  }

  void ReadCaller() {
    std::array<char, kRelayReadBytes> room;
    const Transfer read = caller_.transport->Read(room);
    if (read.outcome == Outcome::kEnded) return Close();
    if (phase_ == Phase::kLeaving) {
      dropped_bytes_ += read.bytes;
      if (dropped_bytes_ > kLingerBytes) return Close();
    } else if (read.bytes > 0) {
      Pass(screen_.FromCaller({room.data(), read.bytes}, steady_clock::now(), grpc_.output));
      CountThreadCalls();
      if (port_.load.uploads) port_.load.uploads->MakeRoom();
      LimitStrangers(port_);
    }
    if (phase_ == Phase::kClosed) return;
    caller_.paused = phase_ == Phase::kRelaying && grpc_.blocked;
    if (!caller_.paused) After(caller_, read.outcome, &RelayedConnection::ReadCaller);
  }

  void CountThreadCalls() {
    for (const uint32_t stream : screen_.TakeThreadCalls()) {
      port_.thread_calls.push_back({weak_from_this(), stream});
      LimitThreadCalls(port_);
    }
  }

  // Acts on what the screen has just said and written.
  void Pass(const absl::Status& verdict) {
    Recount();
    if (!caller_.blocked) WriteCaller();
    if (phase_ == Phase::kClosed) return;
    if (!verdict.ok()) {
      screen_.TellError(verdict, caller_.output);
      return Leave(verdict.code());
    }
    if (grpc_.output.empty() || grpc_.blocked) return;
    // gRPC spends nothing on a connection until that has greeted it.
    if (end_for_grpc_ >= 0) {
      if (!port_.entrance) return Close();
      port_.entrance(std::exchange(end_for_grpc_, -1));
      undelivered_.Set(true);
      After(grpc_, Outcome::kAwaitsReadable, &RelayedConnection::ReadGrpc);
    }
    WriteGrpc();
  }

  void WriteGrpc() {
    if (phase_ != Phase::kRelaying) return;
    const Outcome outcome = Write(grpc_);
    if (grpc_.blocked) return After(grpc_, outcome, &RelayedConnection::WriteGrpc);
    // If gRPC has hung up, its last bytes are still to be read.
    grpc_.output.clear();
    Resume(caller_, &RelayedConnection::ReadCaller);
  }

  void Resume(Side& side, void (RelayedConnection::*read)()) {
    if (std::exchange(side.paused, false)) After(side, Outcome::kAwaitsReadable, read);
  }

  void ReadGrpc() {
    if (phase_ != Phase::kRelaying) return;
    std::array<char, kRelayReadBytes> room;
    const Transfer read = grpc_.transport->Read(room);
    if (read.outcome == Outcome::kEnded) return Leave(absl::StatusCode::kUnavailable);
    screen_.FromServer({room.data(), read.bytes}, caller_.output);
    Recount();
    grpc_.paused = true;
    if (!caller_.blocked) WriteCaller();
  }

  void WriteCaller() {
    Outcome outcome = Write(caller_);
    while (outcome == Outcome::kMoved && phase_ == Phase::kRelaying) {
      screen_.TellRefusals(caller_.output);
      if (caller_.output.empty()) break;
      outcome = Write(caller_);
    }
    if (outcome == Outcome::kEnded) return Close();
    backlog_.Set(caller_.blocked && screen_.trusted());
    if (caller_.blocked) {
      deadline_ = steady_clock::now() + port_.rules.timeout;
      return After(caller_, outcome, &RelayedConnection::WriteCaller);
    }
    deadline_.reset();
    if (phase_ == Phase::kRelaying) return Resume(grpc_, &RelayedConnection::ReadGrpc);
    undelivered_.Set(false);
    caller_.transport->EndWriting();
    deadline_ = steady_clock::now() + kLingerTime;
  }

  void Leave(absl::StatusCode why) {
    phase_ = Phase::kLeaving;
    CloseGrpcSide();
    screen_.Close(why);
    Resume(caller_, &RelayedConnection::ReadCaller);
    if (!caller_.blocked) WriteCaller();
  }

  void CloseGrpcSide() {
    error_code ignored;
    grpc_.socket.close(ignored);
    if (end_for_grpc_ >= 0) close(std::exchange(end_for_grpc_, -1));
  }

  void Recount() {
    port_.stranger_calls -= std::exchange(counted_calls_, screen_.stranger_calls());
    port_.stranger_calls += counted_calls_;
    if (!screen_.trusted() || list_ == &port_.trusted) return;
    port_.trusted.splice(port_.trusted.end(), *list_, place_);
    list_ = &port_.trusted;
  }

  Port& port_;
  Side caller_;
  Side grpc_;
  int end_for_grpc_;  // -1 once gRPC has it, or it is closed
  CallScreen screen_;
  Phase phase_ = Phase::kRelaying;
  std::optional<steady_clock::time_point> deadline_;  // for the caller to read, or to hang up
  size_t dropped_bytes_ = 0;

  Connections* list_ = nullptr;
  Connections::iterator place_;
  size_t counted_calls_ = 0;
  Tally backlog_{port_.backlogs};
  Tally undelivered_{port_.undelivered};
};

// Refusing newcomers would let strangers keep everyone out. So the address that holds the most
// loses its oldest connection, and one that shows its credentials promptly is never the oldest.
void LimitStrangers(Port& port) {
  while (port.strangers.size() > port.max_strangers ||
         port.stranger_calls > kMaxCallsOfAllStrangers) {
    std::map<std::string_view, size_t> held;
    for (const auto& each : port.strangers) {
      held[each->screen().peer()] += 1 + each->screen().stranger_calls();
    }
    const std::shared_ptr<RelayedConnection> loser = *std::ranges::max_element(
        port.strangers, {}, [&](const auto& each) { return held[each->screen().peer()]; });
    loser->Close(absl::StatusCode::kUnavailable);
  }
}

// Refusing the newest would let a few idle calls keep all others out.
void LimitThreadCalls(Port& port) {
  std::erase_if(port.thread_calls, [](const ThreadCall& call) {
    const std::shared_ptr<RelayedConnection> connection = call.connection.lock();
    return !connection || !connection->screen().IsOpen(call.stream);
  });
  if (port.thread_calls.size() <= kMaxThreadCalls) return;
  const ThreadCall& oldest = port.thread_calls.front();
  oldest.connection.lock()->Evict(oldest.stream);
}

size_t MaxStrangers(Callers callers, const PortRules& rules) {
  // These are mere newcomers, whom the acceptor limits.
  if (callers == Callers::kClients && rules.open_to_all) return SIZE_MAX;
  return std::clamp<size_t>(DescriptorsForStrangers(callers) / kDescriptorsOfAConnection, 1,
                            kMaxStrangers);
}

class ThreadedRelay final : public Relay {
 public:
  ThreadedRelay(Callers callers, TransportFactory make_transport, const PortRules& rules,
                Entrance entrance)
      : port_{context_, std::move(make_transport), rules, std::move(entrance),
              MaxStrangers(callers, rules)} {
    if (rules.memory) port_.load.uploads = std::make_shared<Uploads>(*rules.memory);
  }

  ~ThreadedRelay() override {
    context_.stop();
    if (thread_.joinable()) thread_.join();
    for (const auto& connection : All()) connection->Close();
  }

  absl::Status Start(Endpoint& endpoint, Callers callers) {
    const auto admit = [this](int socket, bool surplus) { Admit(socket, surplus); };
    ASSIGN_OR_RETURN(acceptor_, Acceptor::Listen(endpoint, callers, context_, admit));
    Tick();
    thread_ = std::thread([this] { context_.run(); });
    return absl::OkStatus();
  }

  bool has_backlog() const override { return port_.backlogs > 0; }

  void StopAdmitting() override {
    std::packaged_task<void()> stop([this] { port_.entrance = nullptr; });
    const std::future<void> stopped = stop.get_future();
    asio::post(context_, [stop = std::move(stop)]() mutable { stop(); });
    stopped.wait();
  }

  void Flush() override {
    const steady_clock::time_point deadline = steady_clock::now() + std::chrono::milliseconds(500);
    while (port_.undelivered > 0 && steady_clock::now() < deadline) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    }
  }

 private:
  void Admit(int socket, bool surplus) {
    std::array<int, 2> pair{};
    if (surplus || !port_.entrance ||
        socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()) != 0) {
      close(socket);
      CountRefusedConnection();
      return;
    }
    std::make_shared<RelayedConnection>(port_, socket, pair)->Start();
    LimitStrangers(port_);
  }

  // Its calls are never read, so it counts as one.
  void CountRefusedConnection() const {
    const CallWatcher watcher = port_.rules.watch ? port_.rules.watch("") : nullptr;
    if (watcher) watcher(absl::StatusCode::kUnavailable);
  }

  // A copy, since closing one changes the lists.
  Connections All() const {
    Connections all = port_.strangers;
    all.insert(all.end(), port_.trusted.begin(), port_.trusted.end());
    return all;
  }

  void Tick() {
    port_.load.calls.Fade();
    for (const auto& connection : All()) connection->Tick(steady_clock::now());
    ticker_.expires_after(std::chrono::seconds(1));
    ticker_.async_wait([this](error_code /*error*/) { Tick(); });
  }

  asio::io_context context_{1};
  Port port_;
  asio::steady_timer ticker_{context_};
  std::unique_ptr<Acceptor> acceptor_;
  std::thread thread_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Relay>> Relay::Listen(Endpoint& endpoint, Callers callers,
                                                     TransportFactory make_transport,
                                                     const PortRules& rules, Entrance entrance) {
  auto relay = std::make_unique<ThreadedRelay>(callers, std::move(make_transport), rules,
                                               std::move(entrance));
  RETURN_IF_ERROR(relay->Start(endpoint, callers));
  return relay;
}

}  // namespace conclave::net
