// The calls of one connection that are ended without gRPC's help, until their caller has been told.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>

#include <absl/status/status.h>

namespace conclave::net {

class Refusals {
 public:
  // For a call that gRPC has not seen. The message must be printable ASCII, without a percent sign.
  void Refuse(uint32_t stream, absl::Status status, bool input_over);
  // For one whose reply may have begun. Its caller sees RESOURCE_EXHAUSTED.
  void Reset(uint32_t stream);

  size_t size() const { return waiting_.size(); }
  // Appends the frames of the oldest, while `out` is short. They take much more room than this.
  void Tell(std::string& out);

 private:
  struct Refusal {
    absl::Status status;  // OK for a bare reset
    uint32_t stream;
    bool input_over;
  };

  std::deque<Refusal> waiting_;
};

}  // namespace conclave::net
