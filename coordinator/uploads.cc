#include "coordinator/uploads.h"

#include "base/printable.h"
#include "base/status.h"

namespace conclave {

// They also give way when the last of the budget, which is for small requests, is running out.
bool Uploads::crowded() const {
  const size_t limit = budget_.limit();
  return bytes_ > (budget_.used() > limit - limit / 16 ? limit / 64 : share());
}

void Uploads::MakeRoom() {
  while (crowded()) {
    Upload& loser = *open_.front();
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
  return absl::OkStatus();
}

}  // namespace conclave
