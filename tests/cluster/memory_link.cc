#include "tests/cluster/memory_link.h"

#include <utility>

#include "base/status.h"

namespace conclave {
namespace {

class PostingEnd final : public worker::CoordinatorLink {
 public:
  PostingEnd(std::shared_ptr<MemoryLink> link, net::EventLoop& loop,
             std::future<absl::StatusCode> end)
      : link_(std::move(link)), loop_(loop), end_(std::move(end)) {}

  void Send(control::WorkerMessage message) override {
    loop_.Post([link = link_, message = std::move(message)] { link->Receive(message); });
  }

  absl::Status Close() override {
    loop_.Post([link = link_] { link->Break(); });
    return {end_.get(), "the stream ended"};
  }

 private:
  const std::shared_ptr<MemoryLink> link_;
  net::EventLoop& loop_;
  std::future<absl::StatusCode> end_;
};

}  // namespace

std::unique_ptr<worker::CoordinatorLink> MemoryLink::WorkersEnd(net::EventLoop& loop) {
  return std::make_unique<PostingEnd>(shared_from_this(), loop, end_.get_future());
}

void MemoryLink::Send(control::CoordinatorMessage message) {
  if (!closed_) inbox_.Push(std::move(message));
}

void MemoryLink::Close(const absl::Status& reason) {
  if (std::exchange(closed_, true)) return;
  inbox_.Close();
  end_.set_value(reason.code());
}

void MemoryLink::Receive(const control::WorkerMessage& message) {
  if (closed_) return;
  if (rank_) return keeper_.OnWorkerMessage(*rank_, message);
  const absl::StatusOr<int> rank = keeper_.OnWorkerJoined(message.hello(), *this);
  if (!rank.ok()) return Close(rank.status());
  rank_ = *rank;
}

void MemoryLink::Break() {
  if (!closed_ && rank_) keeper_.OnWorkerDisconnected(*rank_);
  Close(Unavailable("the stream broke"));
}

}  // namespace conclave
