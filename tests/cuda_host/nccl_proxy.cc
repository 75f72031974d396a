#include "tests/cuda_host/nccl_proxy.h"

#include <poll.h>
#include <sys/socket.h>

#include <chrono>
#include <utility>

#include "tests/cuda_host/violation.h"

namespace conclave::kernels::cuda_host {
namespace {

constexpr char kQuestion = '?';
constexpr char kAnswer = '!';
constexpr char kFarewell = '.';

}  // namespace

Proxy::Proxy(const Mesh& mesh, std::vector<int> local_peers)
    : mesh_(mesh), local_peers_(std::move(local_peers)), thread_([this] { Serve(); }) {}

Proxy::~Proxy() {
  for (const int peer : local_peers_) Tell(peer, kFarewell);
  thread_.join();
}

void Proxy::AskLocalPeers() {
  answers_ = 0;
  for (const int peer : local_peers_) Tell(peer, kQuestion);
  while (answers_ < local_peers_.size() && !mesh_.aborted()) {
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void Proxy::Tell(int peer, char message) const {
  send(mesh_.socket_to(peer), &message, 1, MSG_NOSIGNAL);
}

void Proxy::Serve() {
  std::vector<pollfd> sockets;
  sockets.reserve(local_peers_.size());
  for (const int peer : local_peers_) sockets.push_back({mesh_.socket_to(peer), POLLIN});
  for (size_t open = sockets.size(); open > 0;) {
    if (poll(sockets.data(), sockets.size(), -1) <= 0) continue;
    for (size_t index = 0; index < sockets.size(); ++index) {
      if (sockets[index].revents == 0) continue;
      char message = kFarewell;  // which a peer that has exited is taken to have said
      recv(sockets[index].fd, &message, 1, 0);
      if (message == kQuestion && Setting("CONCLAVE_CUDA_HOST_FROZEN_PROXIES", 0) == 0)
        Tell(local_peers_[index], kAnswer);
      if (message == kAnswer) ++answers_;
      if (message != kFarewell) continue;
      sockets[index].fd = -1;
      --open;
    }
  }
}

}  // namespace conclave::kernels::cuda_host
