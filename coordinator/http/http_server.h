// HTTP/1.1 with keep-alive, streamed responses, TLS and CORS, on the event loop. It knows no
// routes.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "coordinator/event_loop.h"
#include "coordinator/options.h"

namespace conclave {

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string authorization;
  std::string request_id;  // the X-Request-Id header
  std::string body;
};

struct HttpRefusal {
  int status;
  std::string reason;
};

// Takes one response: either Respond, or BeginStream, any number of Stream, and EndStream. Nothing
// blocks, and once the client has left, everything is ignored. One that falls far behind its stream
// is made to leave.
class HttpResponder {
 public:
  virtual ~HttpResponder() = default;

  virtual void Respond(int status, std::string_view content_type, std::string_view body) = 0;

  virtual void BeginStream(std::string_view content_type) = 0;
  virtual void Stream(std::string_view data) = 0;
  virtual void EndStream() = 0;
  // Until the response is complete, `task` runs whenever nothing has been sent for so long that a
  // proxy might soon give up. It never runs from inside these methods.
  virtual void OnSilence(std::function<void()> task) = 0;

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
  // Whether its response is private, and yet it needs no credentials.
  virtual bool IsUnguarded(const HttpRequest& /*request*/) const { return false; }

  // Takes a request that has passed Screen. The response to a HEAD is sent without its body.
  virtual void Handle(HttpRequest request, const std::shared_ptr<HttpResponder>& responder) = 0;
  // Words the response to a request that is not handled.
  virtual void Refuse(int status, std::string_view reason, HttpResponder& responder) = 0;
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
                                                          const FrontOptions& options,
                                                          std::unique_ptr<HttpHandler> handler,
                                                          EventLoop& loop);

}  // namespace conclave
