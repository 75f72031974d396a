#include "net/uploads.h"

#include "base/status.h"

namespace conclave::net {
namespace {

constexpr size_t kSmallUploadBytes = 256 << 10;

}  // namespace

SizeLimit Uploads::largest_request() const {
  if (share() >= kMaxRequestBytes) return {kMaxRequestBytes};
  return {share(), ", a quarter of the server's --request-memory-mib"};
}

Upload* Uploads::NextToRefuse() const {
  const std::list<Upload*>& rivals = bytes_ - large_bytes_ > least_share() ? open_ : large_;
  // The last of the budget is for small requests.
  const bool running_out = budget_.used() > budget_.limit() - budget_.limit() / 16;
  // The largest request and its buffers are a little over the share, and must still get through.
  const bool crowded = running_out ? bytes_ > least_share() : bytes_ > share() && rivals.size() > 1;
  return crowded ? rivals.front() : nullptr;
}

void Uploads::MakeRoom() {
  while (Upload* const loser = NextToRefuse()) {
    std::exchange(loser->refuse_, nullptr)(ResourceExhausted(
        "the requests that are still arriving hold too much memory, and this one has taken the "
        "longest; try again later"));
  }
}

Upload::Upload(std::shared_ptr<Uploads> port, std::function<void(const absl::Status&)> refuse)
    : port_(std::move(port)),
      place_(port_->open_.insert(port_->open_.end(), this)),
      refuse_(std::move(refuse)),
      memory_(port_->budget_) {}

Upload::~Upload() {
  port_->bytes_ -= memory_.bytes();
  port_->open_.erase(place_);
  if (!place_among_large_) return;
  port_->large_bytes_ -= memory_.bytes();
  port_->large_.erase(*place_among_large_);
}

absl::Status Upload::GrowTo(size_t bytes) {
  const size_t before = memory_.bytes();
  RETURN_IF_ERROR(memory_.GrowTo(bytes));
  port_->bytes_ += memory_.bytes() - before;
  if (place_among_large_) {
    port_->large_bytes_ += memory_.bytes() - before;
  } else if (bytes > kSmallUploadBytes) {
    port_->large_bytes_ += memory_.bytes();
    place_among_large_ = port_->large_.insert(port_->large_.end(), this);
  }
  return absl::OkStatus();
}

}  // namespace conclave::net
