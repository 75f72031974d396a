// Who may make which calls on one of the gRPC ports.
#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string_view>

#include <absl/status/status.h>

#include "base/memory_budget.h"

namespace conclave::net {

struct CallHead {
  std::string_view path;
  std::string_view authorization;
  std::string_view peer;  // an IP address
};

struct Verdict {
  enum class Kind {
    kTrusted,  // it has whatever credentials the port asks for
    kOpen,     // it has none, and its method needs none
    kRefused,
    kUnknown  // there is no such method
  };

  Kind kind;
  // If trusted, the caller may go on sending for ever. If open, it may go on listening for ever.
  bool endless = false;
  // It holds one of gRPC's threads for as long as it is open.
  bool takes_thread = false;
};

inline constexpr const char* kNoSuchMethod = "this port has no such method";

// Is told how one call ended.
using CallWatcher = std::function<void(absl::StatusCode)>;

// A connection is a stranger until it has made a trusted call.
struct PortRules {
  // Is called on the port's own thread, and not on the event loop.
  std::function<Verdict(const CallHead&)> judge;
  // What a refused call ends with.
  absl::Status refusal;
  // For a request to arrive, and for the caller to take more of what it is sent.
  std::chrono::seconds timeout;
  // For a stranger to make a call that is not refused, and then for each further one.
  std::chrono::seconds stranger_timeout;
  // It asks for no credentials. Strangers are then mere newcomers, and trust proves nothing.
  bool open_to_all = false;
  // If there is one, the messages of trusted calls are limited, and count in it as they arrive.
  std::optional<MemoryBudget> memory;
  // Gives the watcher of a call, or null if it needs none. The path is empty if the call was
  // refused before that was read. This may be null too. Both are called on the port's own thread.
  std::function<CallWatcher(std::string_view path)> watch;
};

}  // namespace conclave::net
