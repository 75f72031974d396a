// HTTP/1.1 with keep-alive, streamed responses, TLS and CORS, on the event loop. It knows no
// routes.
//
// Beast parses requests and serializes heads. A connection writes its own socket, so that all the
// tokens of a turn of the loop go out in one system call, with every byte charged to the budget.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "base/memory_budget.h"
#include "net/event_loop.h"
#include "net/listener_options.h"

namespace conclave::net {

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string api_key;     // the X-Api-Key header
  std::string request_id;  // the X-Request-Id header
  std::string traceparent;
  std::string body;
  MemoryCharge memory;  // counts the body, once it is whole
};

struct HttpRefusal {
  int status;
  std::string reason;
};

// How a request ended.
struct HttpEnding {
  // Outcomes that no client is told.
  static constexpr int kNotReading = 408;
  static constexpr int kClientLeft = 499;

  std::string_view route;  // from HttpHandler::RouteOf
  std::string method;
  int status = 0;   // of the status line, or the outcome if none was sent
  int outcome = 0;  // the status, unless a stream failed or the client gave up
};

// Takes one response: either Respond, or BeginStream, any number of Stream, and EndStream. Nothing
// blocks, and once the client has left, everything is ignored. One that falls far behind its stream
// is made to leave. A 429 or a 503 gets a Retry-After.
class HttpResponder {
 public:
  virtual ~HttpResponder() = default;

  virtual void Respond(int status, std::string_view content_type, std::string body) = 0;

  virtual void BeginStream(std::string_view content_type) = 0;
  virtual void Stream(std::string data) = 0;
  // `outcome` is 200, or the status of the error that the stream has told of.
  virtual void EndStream(int outcome) = 0;
  // Until the response is complete, `task` runs whenever nothing has been sent for so long that a
  // proxy might soon give up. It never runs from inside these methods.
  virtual void OnSilence(std::function<void()> task) = 0;
  // Has that task run after `delay` already, if by then the response has not begun.
  virtual void BreakSilenceWithin(std::chrono::milliseconds delay) = 0;

  // `task` runs if the client leaves before the response is complete, or at once if it has left. It
  // never runs from inside the methods above, and replaces any earlier one.
  virtual void OnAbandoned(std::function<void()> task) = 0;
};

class HttpHandler {
 public:
  virtual ~HttpHandler() = default;

  // These two judge a request by its header, before its body takes any memory. A body that the
  // handler does not read is dropped as it arrives.
  virtual std::optional<HttpRefusal> Screen(const HttpRequest& /*request*/) const {
    return std::nullopt;
  }
  virtual bool ReadsBody(const HttpRequest& /*request*/) const { return false; }
  // What requests are charged to. The default is enough for those without a body.
  virtual MemoryBudget memory() const { return MemoryBudget(size_t{16} << 20); }
  // Whether its response is private, and yet it needs no credentials.
  virtual bool IsUnguarded(const HttpRequest& /*request*/) const { return false; }

  // Takes a request that has passed Screen. The response to a HEAD is sent without its body.
  virtual void Handle(HttpRequest request, const std::shared_ptr<HttpResponder>& responder) = 0;
  // Words the response to a request that is not handled. `route` is from RouteOf.
  virtual void Refuse(std::string_view route, int status, std::string_view reason,
                      HttpResponder& responder) = 0;

  // What OnEnded is to call the request, which may be only partly read. It must outlive the server.
  virtual std::string_view RouteOf(const HttpRequest& /*request*/) const { return {}; }
  // Once for each request, refused or handled, when its response is written or its client gone.
  virtual void OnEnded(const HttpEnding& /*ending*/) {}
};

// Accepts connections until it is destroyed, which may happen only after the loop has stopped.
class HttpServer {
 public:
  virtual ~HttpServer() = default;
  // Whether some request has been read, and its response not yet wholly written.
  virtual bool busy() const = 0;
};

// Fills in the endpoint's port if it was 0.
absl::StatusOr<std::unique_ptr<HttpServer>> ListenForHttp(Endpoint& endpoint,
                                                          const ListenerOptions& options,
                                                          std::unique_ptr<HttpHandler> handler,
                                                          EventLoop& loop);

}  // namespace conclave::net
