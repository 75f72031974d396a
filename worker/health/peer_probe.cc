#include "worker/health/peer_probe.h"

#include <algorithm>
#include <array>
#include <deque>
#include <map>
#include <utility>

#include <absl/strings/numbers.h>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

using boost::asio::ip::tcp;
using boost::system::error_code;

// The largest group twice over, since a peer may have called again before its old call is dropped.
constexpr size_t kMaxCallers = 2048;

class TcpProbe final : public PeerProbe {
 public:
  explicit TcpProbe(int patience) : patience_(patience) {}

  // Returns what kept it from listening, or nothing.
  std::string Listen(const std::string& host) {
    error_code error;
    std::string obstacle = "the name is unknown";
    for (const tcp::endpoint local : tcp::resolver(context_).resolve(host, "0", error)) {
      listener_.close(error);
      if (!listener_.open(local.protocol(), error) && !listener_.bind(local, error) &&
          !listener_.listen(kMaxCallers, error) && !listener_.non_blocking(true, error)) {
        return {};
      }
      obstacle = error.message();
    }
    return obstacle;
  }

  std::string address() const override {
    const tcp::endpoint local = listener_.local_endpoint();
    return fmt::format("{}:{}", local.address().to_string(), local.port());
  }

  void SetPeers(const std::vector<std::string>& addresses) override {
    std::erase_if(peers_,
                  [&](const auto& peer) { return std::ranges::count(addresses, peer.first) == 0; });
    for (const std::string& address : addresses) {
      if (!peers_.contains(address)) peers_.emplace(address, Peer{Dial(address)});
    }
  }

  std::vector<std::string> Beat() override {
    // This retires the dials that have ended.
    context_.restart();
    context_.poll();
    Answer();
    std::vector<std::string> unreachable;
    for (auto& [address, peer] : peers_) {
      std::array<char, 256> answers{};
      error_code error;
      peer.socket.read_some(boost::asio::buffer(answers), error);
      peer.silent_beats = error ? peer.silent_beats + 1 : 0;
      const bool broken = error && error != boost::asio::error::would_block;
      // TCP retries ever more rarely, so only a new connection finds a mended network soon.
      if (broken || (peer.silent_beats > 0 && peer.silent_beats % patience_ == 0)) {
        peer.socket = Dial(address);
      }
      if (peer.silent_beats >= patience_) unreachable.push_back(address);
    }
    return unreachable;
  }

 private:
  struct Peer {
    tcp::socket socket;
    int silent_beats = 0;
  };

  // It does not wait. Reading the socket shows any failure.
  tcp::socket Dial(const std::string& address) {
    tcp::socket caller(context_);
    const size_t colon = address.rfind(':');
    error_code error;
    const auto host = boost::asio::ip::make_address(address.substr(0, colon), error);
    int port = 0;
    if (error || !absl::SimpleAtoi(address.substr(colon + 1), &port)) return caller;
    caller.async_connect(tcp::endpoint(host, port), [](error_code /*error*/) {});
    caller.non_blocking(true, error);
    return caller;
  }

  void Answer() {
    error_code error;
    for (tcp::socket caller = listener_.accept(error); !error; caller = listener_.accept(error)) {
      caller.set_option(tcp::no_delay(true), error);
      if (caller.non_blocking(true, error)) continue;
      // The oldest gives way. If it is a real peer, it calls again.
      if (callers_.size() == kMaxCallers) callers_.pop_front();
      callers_.push_back(std::move(caller));
    }
    std::erase_if(callers_, [&](tcp::socket& caller) {
      return caller.write_some(boost::asio::buffer("", 1), error) == 0;
    });
  }

  const int patience_;
  boost::asio::io_context context_;
  tcp::acceptor listener_{context_};
  std::deque<tcp::socket> callers_;
  std::map<std::string, Peer> peers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PeerProbe>> PeerProbe::Listen(const std::string& host,
                                                             int patience) {
  auto probe = std::make_unique<TcpProbe>(patience);
  const std::string obstacle = probe->Listen(host);
  if (obstacle.empty()) return probe;
  return FailedPrecondition(
      "cannot listen for other ranks at {}; --advertise-address must be an address of this "
      "machine ({})",
      Printable(host), obstacle);
}

}  // namespace conclave::worker
