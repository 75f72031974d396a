#include "worker/health/peer_probe.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <system_error>

#include "base/printable.h"
#include "base/status.h"
#include "worker/host/host.h"

namespace conclave::worker {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;
// The largest group twice over, since a peer may have called again before its old call is dropped.
constexpr size_t kMaxCallers = 2048;

std::string LocalAddressOf(int socket) {
  sockaddr_storage storage{};
  auto* local = reinterpret_cast<sockaddr*>(&storage);
  socklen_t length = sizeof(storage);
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  getsockname(socket, local, &length);
  getnameinfo(local, length, host.data(), host.size(), port.data(), port.size(),
              NI_NUMERICHOST | NI_NUMERICSERV);
  return fmt::format("{}:{}", host.data(), port.data());
}

}  // namespace

PeerProbe::Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::StatusOr<std::unique_ptr<PeerProbe>> PeerProbe::Listen(const std::string& host,
                                                             int patience) {
  const AddressList found = Resolve(host, "0");
  std::string obstacle = "the name is unknown";
  for (const addrinfo* local = found.get(); local != nullptr; local = local->ai_next) {
    Socket listener(socket(local->ai_family, SOCK_STREAM | kSocketFlags, 0));
    if (bind(listener.get(), local->ai_addr, local->ai_addrlen) == 0 &&
        listen(listener.get(), kMaxCallers) == 0) {
      std::string address = LocalAddressOf(listener.get());
      return std::unique_ptr<PeerProbe>(
          new PeerProbe(std::move(listener), std::move(address), patience));
    }
    obstacle = std::generic_category().message(errno);
  }
  return FailedPrecondition(
      "cannot listen for other ranks at {}; --advertise-address must be an address of this "
      "machine ({})",
      Printable(host), obstacle);
}

void PeerProbe::SetPeers(const std::vector<std::string>& addresses) {
  std::erase_if(peers_,
                [&](const auto& peer) { return std::ranges::count(addresses, peer.first) == 0; });
  for (const std::string& address : addresses) {
    if (!peers_.contains(address)) peers_[address].socket = Dial(address);
  }
}

std::vector<std::string> PeerProbe::Beat() {
  Answer();
  std::vector<std::string> unreachable;
  for (auto& [address, peer] : peers_) {
    std::array<char, 256> answers{};
    const ssize_t count = recv(peer.socket.get(), answers.data(), answers.size(), 0);
    const bool broken = count == 0 || (count < 0 && errno != EAGAIN);
    peer.silent_beats = count > 0 ? 0 : peer.silent_beats + 1;
    // TCP retries ever more rarely, so only a new connection finds a mended network soon.
    if (broken || (peer.silent_beats > 0 && peer.silent_beats % patience_ == 0)) {
      peer.socket = Dial(address);
    }
    if (peer.silent_beats >= patience_) unreachable.push_back(address);
  }
  return unreachable;
}

PeerProbe::Socket PeerProbe::Dial(const std::string& address) {
  const size_t colon = address.rfind(':');
  const AddressList remote =
      Resolve(address.substr(0, colon), address.substr(colon + 1), AI_NUMERICHOST | AI_NUMERICSERV);
  if (!remote) return Socket();
  Socket caller(socket(remote->ai_family, SOCK_STREAM | kSocketFlags, 0));
  if (connect(caller.get(), remote->ai_addr, remote->ai_addrlen) != 0 && errno != EINPROGRESS) {
    return Socket();
  }
  return caller;
}

void PeerProbe::Answer() {
  while (true) {
    Socket caller(accept4(listener_.get(), nullptr, nullptr, kSocketFlags));
    if (caller.get() < 0) break;
    const int yes = 1;
    setsockopt(caller.get(), IPPROTO_TCP, TCP_NODELAY, &yes, sizeof(yes));
    // The oldest gives way. If it is a real peer, it calls again.
    if (callers_.size() == kMaxCallers) callers_.erase(callers_.begin());
    callers_.push_back(std::move(caller));
  }
  std::erase_if(callers_,
                [](const Socket& caller) { return send(caller.get(), "", 1, MSG_NOSIGNAL) < 0; });
}

}  // namespace conclave::worker
