// The ranks of one group, as threads that talk over the loopback interface.
#pragma once

#include <chrono>
#include <csignal>
#include <functional>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "tests/status_expectations.h"
#include "worker/exchange/communicator.h"

namespace conclave::worker {

class LoopbackGroup {
 public:
  explicit LoopbackGroup(int size, std::chrono::milliseconds timeout = std::chrono::seconds(60)) {
    std::signal(SIGPIPE, SIG_IGN);
    for (int rank = 0; rank < size; ++rank) {
      ranks_.push_back(MakeGlooCommunicator({rank, size, "127.0.0.1", timeout}).value());
      rendezvous_.push_back(ranks_.back()->rendezvous());
    }
  }

  Communicator& operator[](int rank) { return *ranks_[rank]; }
  const std::vector<std::string>& rendezvous() const { return rendezvous_; }

  void Connect() {
    OnEveryRank([&](Communicator& own) { EXPECT_TRUE(IsOk(own.Connect(rendezvous_))); });
  }
  // Closes the rank's sockets, as its death would.
  void Kill(int rank) { ranks_[rank].reset(); }

  void OnEveryRank(const std::function<void(Communicator&)>& work) {
    std::vector<std::jthread> threads;
    for (const auto& rank : ranks_) threads.emplace_back(work, std::ref(*rank));
  }

 private:
  std::vector<std::unique_ptr<Communicator>> ranks_;
  std::vector<std::string> rendezvous_;
};

}  // namespace conclave::worker
