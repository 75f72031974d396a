// Measures a call's messages as their bytes pass by.
//
// gRPC looks at a message's size only once it holds all of it, and inflates a compressed one to
// any size before it looks again.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/status.h>

#include "net/client_limits.h"

namespace conclave::net {

class MessageMeter {
 public:
  MessageMeter(SizeLimit largest, bool takes_many);
  MessageMeter(const MessageMeter&) = delete;
  MessageMeter& operator=(const MessageMeter&) = delete;
  ~MessageMeter();

  // Takes the payload of the call's DATA frames. After an error, gRPC must not get these bytes.
  absl::Status Take(std::string_view bytes);
  // The memory that the unfinished message stands for, or 0 if there is none.
  size_t arriving_bytes() const;

 private:
  class Inflater;

  absl::Status TakePrefix(std::string_view& bytes);
  absl::Status TakeBody(std::string_view& bytes);
  absl::Status CheckSize(size_t bytes) const;

  const SizeLimit largest_;
  const bool takes_many_;
  bool had_one_ = false;
  std::string prefix_;  // while it is not whole
  size_t arrived_ = 0;
  size_t remaining_ = 0;
  std::unique_ptr<Inflater> inflater_;  // null unless the message is compressed
};

}  // namespace conclave::net
