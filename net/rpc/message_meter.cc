#include "net/rpc/message_meter.h"

#define ZLIB_CONST
#include <zlib.h>

#include <array>
#include <cstdint>
#include <utility>

#include "base/status.h"

namespace conclave::net {
namespace {

// Whether the message is compressed, and then its length.
constexpr size_t kPrefixBytes = 5;
constexpr size_t kBytesOfAnInflater = 48 << 10;

}  // namespace

// Keeps nothing of what it inflates.
class MessageMeter::Inflater {
 public:
  Inflater() {
    constexpr int kGzipOrZlib = 32;
    CONCLAVE_CHECK(inflateInit2(&stream_, MAX_WBITS + kGzipOrZlib) == Z_OK);
  }
  Inflater(const Inflater&) = delete;
  Inflater& operator=(const Inflater&) = delete;
  ~Inflater() { inflateEnd(&stream_); }

  size_t size() const { return stream_.total_out; }

  // Stops soon after `most` bytes, or at a fault, which stops gRPC too.
  void Take(std::string_view bytes, size_t most) {
    stream_.next_in = reinterpret_cast<const uint8_t*>(bytes.data());
    stream_.avail_in = static_cast<uInt>(bytes.size());
    std::array<uint8_t, 32 << 10> room;
    do {
      stream_.next_out = room.data();
      stream_.avail_out = room.size();
    } while (inflate(&stream_, Z_NO_FLUSH) == Z_OK && size() <= most);
  }

 private:
  z_stream stream_{};
};

MessageMeter::MessageMeter(SizeLimit largest, bool takes_many)
    : largest_(largest), takes_many_(takes_many) {}

MessageMeter::~MessageMeter() = default;

absl::Status MessageMeter::Take(std::string_view bytes) {
  while (!bytes.empty()) RETURN_IF_ERROR(remaining_ > 0 ? TakeBody(bytes) : TakePrefix(bytes));
  return absl::OkStatus();
}

size_t MessageMeter::arriving_bytes() const {
  if (remaining_ == 0) return 0;
  return kPrefixBytes + arrived_ + (inflater_ ? kBytesOfAnInflater + inflater_->size() : 0);
}

absl::Status MessageMeter::TakePrefix(std::string_view& bytes) {
  if (had_one_ && !takes_many_) return Unimplemented("this method takes one message");
  const std::string_view part = bytes.substr(0, kPrefixBytes - prefix_.size());
  prefix_ += part;
  bytes.remove_prefix(part.size());
  if (prefix_.size() < kPrefixBytes) return absl::OkStatus();

  const std::string prefix = std::exchange(prefix_, {});
  for (const char byte : prefix.substr(1))
    remaining_ = remaining_ << 8 | static_cast<uint8_t>(byte);
  had_one_ = true;
  arrived_ = 0;
  if (prefix[0] != 0 && remaining_ > 0) inflater_ = std::make_unique<Inflater>();
  return CheckSize(remaining_);
}

absl::Status MessageMeter::TakeBody(std::string_view& bytes) {
  const std::string_view part = bytes.substr(0, remaining_);
  bytes.remove_prefix(part.size());
  remaining_ -= part.size();
  arrived_ += part.size();
  if (!inflater_) return absl::OkStatus();
  inflater_->Take(part, largest_.bytes);
  const size_t inflated = inflater_->size();
  if (remaining_ == 0) inflater_.reset();
  return CheckSize(inflated);
}

absl::Status MessageMeter::CheckSize(size_t bytes) const {
  if (bytes <= largest_.bytes) return absl::OkStatus();
  return ResourceExhausted("the message is over {}", largest_.Describe());
}

}  // namespace conclave::net
