// What passes between a ChildLauncher and its processes. The launcher's standard input is a socket,
// on which it is sent one end of another socket for each child. On that go a Question, a tick at
// the child's start and after each kTickTime that it computes, kAnswerFollows and an Answer.
#pragma once

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include <absl/status/status.h>

#include "grammar/child_process.h"

namespace conclave::grammar::child_protocol {

inline constexpr std::chrono::milliseconds kTickTime{10};
inline constexpr char kTick = '.';
inline constexpr char kAnswerFollows = '=';

// Each is followed by its `bytes`.
struct Question {
  ChildLimits limits;
  int32_t niceness = 0;
  uint32_t bytes = 0;
};
struct Answer {
  absl::StatusCode code = absl::StatusCode::kOk;
  uint32_t bytes = 0;  // of the value, or of the error's message
};

// A message of one byte, with room for one descriptor.
struct Handover {
  Handover() = default;
  Handover(const Handover&) = delete;

  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{.msg_iov = &data,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
};

// Stops early if the peer has gone.
template <typename Header>
void Send(int socket, const Header& header, std::string_view text = {}) {
  const std::string_view head(reinterpret_cast<const char*>(&header), sizeof header);
  for (std::string_view bytes : {head, text}) {
    while (!bytes.empty()) {
      const ssize_t sent = send(socket, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent < 0 && errno != EINTR) return;
      if (sent > 0) bytes.remove_prefix(sent);
    }
  }
}

// False if the peer has gone first.
inline bool Receive(int socket, void* into, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket, static_cast<char*>(into) + done, bytes - done, 0);
    if (count == 0 || (count < 0 && errno != EINTR)) return false;
    if (count > 0) done += count;
  }
  return true;
}

}  // namespace conclave::grammar::child_protocol
