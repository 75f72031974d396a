#include "tests/cuda_host/nccl_mesh.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

// How soon a wait notices Abort.
constexpr int kPollMilliseconds = 5;

// Calls bind or connect. The address is abstract, so it leaves no file behind.
bool Attach(decltype(connect)* call, int socket, const std::string& name, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to_n(address.sun_path + 1, sizeof(address.sun_path) - 1, "{}/{}", name, rank);
  return call(socket, reinterpret_cast<sockaddr*>(&address), sizeof(address)) == 0;
}

// One message in each direction, each after its length.
class Conversation {
 public:
  Conversation(int socket, const std::string& message) : socket_(socket) {
    const uint64_t length = message.size();
    outgoing_.assign(reinterpret_cast<const char*>(&length), sizeof(length)).append(message);
  }

  bool done() const { return events() == 0; }
  pollfd wanted() const { return {.fd = broken_ || done() ? -1 : socket_, .events = events()}; }
  std::string reply() const { return incoming_.substr(sizeof(uint64_t)); }

  void Advance() {
    if (events() & POLLOUT) {
      sent_ += Moved(
          send(socket_, &outgoing_[sent_], outgoing_.size() - sent_, MSG_DONTWAIT | MSG_NOSIGNAL));
    }
    if (events() & POLLIN) {
      received_ +=
          Moved(recv(socket_, &incoming_[received_], incoming_.size() - received_, MSG_DONTWAIT));
    }
    if (received_ == sizeof(uint64_t)) {
      uint64_t length = 0;
      std::memcpy(&length, incoming_.data(), sizeof(length));
      incoming_.resize(sizeof(length) + length);
    }
  }

 private:
  short events() const {
    return (sent_ < outgoing_.size() ? POLLOUT : 0) | (received_ < incoming_.size() ? POLLIN : 0);
  }

  size_t Moved(ssize_t result) {
    if (result > 0) return result;
    if (result == 0 || (errno != EAGAIN && errno != EINTR)) broken_ = true;
    return 0;
  }

  int socket_;
  std::string outgoing_;
  std::string incoming_ = std::string(sizeof(uint64_t), '\0');
  size_t sent_ = 0;
  size_t received_ = 0;
  bool broken_ = false;
};

}  // namespace

Mesh::Mesh(std::string name, int rank, int size)
    : name_(std::move(name)), rank_(rank), sockets_(size, -1) {}

Mesh::~Mesh() {
  for (const int socket : sockets_) {
    if (socket >= 0) close(socket);
  }
}

bool Mesh::Connect() {
  // A rank's own entry is its listener.
  const int listener = sockets_[rank_] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  if (!Attach(bind, listener, name_, rank_) || listen(listener, size()) != 0) {
    Violation("a unique id serves one communicator, with each rank once: rank {}: {}", rank_,
              std::strerror(errno));
  }
  for (int peer = 0; peer < rank_; ++peer) {
    if (!Dial(peer)) return false;
  }
  for (int higher = rank_ + 1; higher < size(); ++higher) {
    if (!Accept(listener)) return false;
  }
  return true;
}

bool Mesh::Dial(int peer) {
  sockets_[peer] = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
  while (!Attach(connect, sockets_[peer], name_, peer)) {
    if (aborted_) return false;
    poll(nullptr, 0, kPollMilliseconds);
  }
  const int greeting[] = {rank_, size()};
  send(sockets_[peer], greeting, sizeof(greeting), MSG_NOSIGNAL);
  return true;
}

bool Mesh::Accept(int listener) {
  while (!aborted_) {
    pollfd wanted{.fd = listener, .events = POLLIN};
    if (poll(&wanted, 1, kPollMilliseconds) <= 0) continue;
    const int socket = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
    int greeting[2];
    if (recv(socket, greeting, sizeof(greeting), MSG_WAITALL) != sizeof(greeting)) {
      close(socket);
      continue;
    }
    const auto [peer, peer_size] = greeting;
    if (peer_size != size()) {
      Violation("all ranks must give the same rank count: found {} and {}", size(), peer_size);
    }
    sockets_[peer] = socket;
    return true;
  }
  return false;
}

std::optional<Mesh::Messages> Mesh::Swap(const Messages& messages) {
  Messages replies;
  std::map<int, Conversation> conversations;
  for (const auto& [peer, message] : messages) {
    if (peer == rank_) {
      replies[peer] = message;
    } else {
      conversations.try_emplace(peer, sockets_[peer], message);
    }
  }
  while (!aborted_) {
    std::vector<pollfd> wanted;
    for (auto& [peer, conversation] : conversations) {
      conversation.Advance();
      if (!conversation.done()) wanted.push_back(conversation.wanted());
    }
    if (wanted.empty()) {
      for (const auto& [peer, conversation] : conversations) replies[peer] = conversation.reply();
      return replies;
    }
    poll(wanted.data(), wanted.size(), kPollMilliseconds);
  }
  return std::nullopt;
}

}  // namespace conclave::kernels::cuda_host
