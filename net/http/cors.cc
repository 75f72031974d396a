#include "net/http/cors.h"

#include <arpa/inet.h>

#include <algorithm>

#include <absl/strings/ascii.h>
#include <fmt/core.h>

#include "base/printable.h"

namespace conclave::net {
namespace {

struct Authority {
  std::string host;  // in lower case; an IPv6 address keeps its brackets
  std::string port;  // or empty
};

// Of an origin or a Host field.
Authority AuthorityOf(std::string_view text) {
  if (const size_t scheme = text.find("://"); scheme != text.npos) text.remove_prefix(scheme + 3);
  const size_t colon = text.ends_with(']') ? text.npos : text.rfind(':');
  return {absl::AsciiStrToLower(std::string(text.substr(0, colon))),
          colon == text.npos ? "" : std::string(text.substr(colon + 1))};
}

bool IsIpv4Address(const std::string& host) {
  in_addr address{};
  return inet_pton(AF_INET, host.c_str(), &address) == 1;
}

bool IsThisMachine(const std::string& host) {
  return host == "localhost" || host.ends_with(".localhost") || host == "[::1]" ||
         (host.starts_with("127.") && IsIpv4Address(host));
}

// Whether a stranger could own the name, and so say what address it stands for.
bool IsPublicName(const std::string& host) {
  if (host.find('.') == host.npos || host.starts_with('[') || IsIpv4Address(host)) return false;
  return std::ranges::none_of(
      std::initializer_list<std::string_view>{".localhost", ".localdomain", ".local", ".internal",
                                              ".svc"},
      [&](std::string_view ending) { return host.ends_with(ending); });
}

// A page may change User-Agent and Accept-Language, but cannot remove the latter, which programs
// seldom send. Node's fetch does, along with Sec-Fetch-Mode. A page cannot add that, and a browser
// sends it to a public name only over HTTPS, where a rebound name would fail the certificate.
bool IsFromBrowserInTheClear(const IncomingRequest& incoming) {
  return incoming.has_languages && !incoming.has_fetch_mode;
}

// People copy an origin from the address bar, or write its default port.
std::string AsBrowsersSpell(std::string origin) {
  absl::AsciiStrToLower(&origin);
  if (origin.ends_with('/') && !origin.ends_with("//")) origin.pop_back();
  const std::string_view default_port = origin.starts_with("https:") ? ":443" : ":80";
  if (origin.ends_with(default_port)) origin.erase(origin.size() - default_port.size());
  return origin;
}

}  // namespace

bool IsPreflight(const IncomingRequest& incoming) {
  return incoming.request.method == "OPTIONS" && !incoming.origin.empty() &&
         !incoming.intended_method.empty();
}

PagePolicy::PagePolicy(const ListenerOptions& options, const Endpoint& own)
    : origins_(options.allowed_origins),
      checks_host_(options.only_for_this_machine),
      own_{absl::AsciiStrToLower(own.host), own.port} {
  if (!origins_) return;
  for (std::string& origin : *origins_) origin = AsBrowsersSpell(origin);
  allows_all_ = std::ranges::count(*origins_, "*") > 0;
}

std::optional<HttpRefusal> PagePolicy::Screen(const IncomingRequest& incoming,
                                              bool unguarded) const {
  if (!incoming.origin.empty()) {
    if (Allows(incoming.origin)) return std::nullopt;
    return HttpRefusal{403,
                       fmt::format("a page from {} may call only if --allowed-origins names it",
                                   Printable(incoming.origin, 100))};
  }
  // A browser names the origin of every other request, even to the page's own site.
  const bool reads = incoming.request.method == "GET" || incoming.request.method == "HEAD";
  if (!reads || !MayBeRebound(incoming, unguarded)) return std::nullopt;
  return HttpRefusal{
      403, fmt::format("{0} may be another site's name for this machine; call localhost, set an "
                       "API key, or add \"http://{0}\" to --allowed-origins",
                       Printable(incoming.host, 100))};
}

CorsGrant PagePolicy::Grant(const IncomingRequest& incoming) const {
  if (incoming.origin.empty() || !Allows(incoming.origin)) return {};
  CorsGrant grant{.origin = allows_all_ ? "*" : incoming.origin};
  if (IsPreflight(incoming)) grant.preflight_headers = incoming.intended_headers;
  return grant;
}

bool PagePolicy::Allows(std::string_view origin) const {
  if (!origins_) return IsThisMachine(AuthorityOf(origin).host);
  return allows_all_ || std::ranges::count(*origins_, AsBrowsersSpell(std::string(origin))) > 0;
}

// A site that points its own name at this machine makes the browser call our port by that name, or
// a port that is forwarded to ours. A proxy that passes its clients' Host on has a port of its own,
// most often the default one. Beyond loopback, programs rightly call us by public names.
bool PagePolicy::MayBeRebound(const IncomingRequest& incoming, bool unguarded) const {
  if (allows_all_) return false;
  const Authority called = AuthorityOf(incoming.host);
  const bool own_port = (called.port.empty() ? "80" : called.port) == std::to_string(own_.port);
  const bool page_reads = unguarded && IsFromBrowserInTheClear(incoming);
  const bool suspect = own_port ? checks_host_ || page_reads : page_reads && !called.port.empty();
  if (!suspect) return false;
  if (!IsPublicName(called.host) || called.host == own_.host) return false;
  return !origins_ || std::ranges::none_of(*origins_, [&](const std::string& origin) {
    return AuthorityOf(origin).host == called.host;
  });
}

}  // namespace conclave::net
