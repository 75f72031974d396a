// Which web pages may call the server from a browser.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "net/http/request_reader.h"
#include "net/http/response_head.h"
#include "net/listener_options.h"

namespace conclave::net {

bool IsPreflight(const IncomingRequest& incoming);

class PagePolicy {
 public:
  // For a server that listens at `own`.
  PagePolicy(const ListenerOptions& options, const Endpoint& own);

  // Judges a request by its header. A browser sends some requests without asking first, so merely
  // withholding a grant would still let a page put the server to work. `unguarded` is
  // what HttpHandler::IsUnguarded says.
  std::optional<HttpRefusal> Screen(const IncomingRequest& incoming, bool unguarded) const;
  // Empty if the request has no origin, or one that is not allowed.
  CorsGrant Grant(const IncomingRequest& incoming) const;

 private:
  bool Allows(std::string_view origin) const;
  bool MayBeRebound(const IncomingRequest& incoming, bool unguarded) const;

  std::optional<std::vector<std::string>> origins_;  // as browsers spell them
  bool allows_all_ = false;
  bool checks_host_;
  Endpoint own_;
};

}  // namespace conclave::net
