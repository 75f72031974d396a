// The connections behind an emulated communicator: a Unix socket between every two ranks, which may
// be threads or processes.
#pragma once

#include <atomic>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace conclave::kernels::cuda_host {

class Mesh {
 public:
  // At most one for each peer, by its rank.
  using Messages = std::map<int, std::string>;

  // All ranks pass the same `name`.
  Mesh(std::string name, int rank, int size);
  ~Mesh();

  // Both block for as long as a peer is missing or dead, and fail only after Abort.
  bool Connect();
  // Sends each message, and returns the one that each of those peers sends in its own call.
  std::optional<Messages> Swap(const Messages& messages);

  // May be called from any thread.
  void Abort() { aborted_ = true; }
  bool aborted() const { return aborted_; }

  int socket_to(int peer) const { return sockets_[peer]; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(sockets_.size()); }

 private:
  bool Dial(int peer);
  bool Accept(int listener);

  const std::string name_;
  const int rank_;
  std::vector<int> sockets_;
  std::atomic<bool> aborted_ = false;
};

}  // namespace conclave::kernels::cuda_host
