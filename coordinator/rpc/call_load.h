#pragma once

#include <algorithm>
#include <cstddef>

namespace conclave {

// An estimate of the memory that gRPC holds for some calls.
//
// gRPC queues new calls without limit, and keeps one there even if it is cancelled, times out or
// loses its connection. Only a reply shows that a call has left the queue, so one that ends without
// any fades from the count, more slowly than the queue empties.
class CallLoad {
 public:
  // Without its metadata and its messages.
  static constexpr size_t kBytesOfACall = 16 << 10;

  size_t bytes() const { return open_ + fading_; }

  void Open(size_t bytes) { open_ += bytes; }
  void End(size_t bytes, bool replied) {
    open_ -= bytes;
    if (!replied) fading_ += bytes;
  }
  // To be called once a second.
  void Fade() { fading_ -= std::min(fading_, 2048 * kBytesOfACall); }

 private:
  size_t open_ = 0;
  size_t fading_ = 0;
};

}  // namespace conclave
