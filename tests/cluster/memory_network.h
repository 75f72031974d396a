// Communicators that pass bytes through memory. ThreadSanitizer cannot follow Gloo's.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "worker/exchange/communicator.h"

namespace conclave {

struct Mailbox;

// Thread-safe. It must outlive its communicators, whose waits have no deadline.
class MemoryNetwork {
 public:
  std::unique_ptr<worker::Communicator> MakeCommunicator(
      const worker::CommunicatorOptions& options);
  std::shared_ptr<Mailbox> Find(const std::string& name);

 private:
  std::mutex mutex_;  // guards `mailboxes_`
  std::map<std::string, std::shared_ptr<Mailbox>> mailboxes_;
};

}  // namespace conclave
