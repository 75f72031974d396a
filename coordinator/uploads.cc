#include "coordinator/uploads.h"

#include "base/printable.h"
#include "base/status.h"

namespace conclave {
namespace {

constexpr size_t kSmallUploadBytes = 256 << 10;

}  // namespace

// They also give way when the last of the budget, which is for small requests, is running out.
bool Uploads::crowded() const {
  const size_t limit = budget_.limit();
  return bytes_ > (budget_.used() > limit - limit / 16 ? least_share() : share());
}

void Uploads::MakeRoom() {
  while (crowded()) {
    Upload& loser = *(bytes_ - large_bytes_ > least_share() ? open_ : large_).front();
    std::exchange(loser.refuse_, nullptr)(ResourceExhausted(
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
  if (bytes > port_->share()) {
    return absl::OutOfRangeError(
        fmt::format("the request is over {}, a quarter of the server's --request-memory-mib",
                    PrintableBytes(port_->share())));
  }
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

}  // namespace conclave
