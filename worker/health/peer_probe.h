// Finds the peers that this worker cannot reach, which a stuck exchange cannot tell: a rank may be
// waiting for one that is itself waiting.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::worker {

// Each worker keeps a TCP connection to each peer, which sends a byte on it at every beat. Nothing
// blocks, and nothing that arrives is interpreted. Not thread-safe.
class PeerProbe {
 public:
  // Listens at a local address, or a name for one. A peer that has not answered for `patience`
  // beats is unreachable.
  static absl::StatusOr<std::unique_ptr<PeerProbe>> Listen(const std::string& host, int patience);

  // HOST:PORT, in numbers.
  const std::string& address() const { return address_; }
  void SetPeers(const std::vector<std::string>& addresses);
  // Answers the peers, and returns those that are unreachable, in order.
  std::vector<std::string> Beat();

 private:
  class Socket {
   public:
    explicit Socket(int descriptor = -1) : descriptor_(descriptor) {}
    Socket(Socket&& other) noexcept : descriptor_(std::exchange(other.descriptor_, -1)) {}
    Socket& operator=(Socket&& other) noexcept {
      std::swap(descriptor_, other.descriptor_);
      return *this;
    }
    ~Socket();
    int get() const { return descriptor_; }

   private:
    int descriptor_;
  };

  struct Peer {
    Socket socket;
    int silent_beats = 0;
  };

  PeerProbe(Socket listener, std::string address, int patience)
      : listener_(std::move(listener)), address_(std::move(address)), patience_(patience) {}
  static Socket Dial(const std::string& address);
  void Answer();

  Socket listener_;
  std::string address_;
  int patience_;
  std::vector<Socket> callers_;
  std::map<std::string, Peer> peers_;
};

}  // namespace conclave::worker
