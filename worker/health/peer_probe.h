// Finds the peers that this worker cannot reach, which a stuck exchange cannot tell: a rank may be
// waiting for one that is itself waiting.
#pragma once

#include <memory>
#include <string>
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

  virtual ~PeerProbe() = default;

  // HOST:PORT, in numbers.
  virtual std::string address() const = 0;
  virtual void SetPeers(const std::vector<std::string>& addresses) = 0;
  // Answers the peers, and returns those that are unreachable, in order.
  virtual std::vector<std::string> Beat() = 0;
};

}  // namespace conclave::worker
