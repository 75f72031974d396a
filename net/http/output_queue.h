#pragma once

#include <cstddef>
#include <list>
#include <string>
#include <string_view>
#include <utility>

namespace conclave::net {

// What a connection has yet to write. Small pieces are joined, so that they go out in one write,
// and large ones are never copied, which would hold up the event loop.
class OutputQueue {
 public:
  size_t unwritten_bytes() const { return bytes_ - written_; }
  // A piece is held until all of it is written.
  size_t held_bytes() const { return bytes_; }
  // The next bytes to write. There must be some.
  std::string_view front() const { return std::string_view(pieces_.front()).substr(written_); }

  void Append(std::string bytes) {
    bytes_ += bytes.size();
    if (!pieces_.empty() && pieces_.back().size() + bytes.size() <= kMostJoinedBytes) {
      pieces_.back() += bytes;
    } else if (!bytes.empty()) {
      pieces_.push_back(std::move(bytes));
    }
  }

  // At most the size of front().
  void Consume(size_t bytes) {
    written_ += bytes;
    if (written_ < pieces_.front().size()) return;
    bytes_ -= std::exchange(written_, 0);
    pieces_.pop_front();
  }

 private:
  static constexpr size_t kMostJoinedBytes = 64 << 10;

  std::list<std::string> pieces_;
  size_t bytes_ = 0;
  size_t written_ = 0;  // of the first piece
};

}  // namespace conclave::net
