// A worker's stream to a coordinator in the same process.
#pragma once

#include <future>
#include <memory>
#include <optional>

#include "coordinator/cluster/keeper.h"
#include "net/event_loop.h"
#include "worker/link/coordinator_link.h"

namespace conclave {

// The coordinator's end, which is used on the event loop only.
class MemoryLink final : public coordinator::WorkerLink,
                         public std::enable_shared_from_this<MemoryLink> {
 public:
  MemoryLink(coordinator::ClusterKeeper& keeper, worker::Inbox& inbox)
      : keeper_(keeper), inbox_(inbox) {}

  // The worker's end. Call it once, from any thread.
  std::unique_ptr<worker::CoordinatorLink> WorkersEnd(net::EventLoop& loop);

  void Send(control::CoordinatorMessage message) override;
  void Close(const absl::Status& reason) override;
  void Receive(const control::WorkerMessage& message);
  // Ends the stream as a network failure would.
  void Break();

 private:
  coordinator::ClusterKeeper& keeper_;
  worker::Inbox& inbox_;  // may be gone once `closed_` is set
  std::optional<int> rank_;
  bool closed_ = false;
  std::promise<absl::StatusCode> end_;
};

}  // namespace conclave
