#include "cli/bench/http_pool.h"

#include <sys/epoll.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <span>
#include <unordered_map>

#include <absl/strings/ascii.h>
#include <curl/curl.h>

#include "base/status.h"
#include "cli/bench/openai_protocol.h"
#include "cli/flags/credentials.h"

namespace conclave::cli {
namespace {

constexpr size_t kMaxKeptBytes = 4 << 20;
constexpr long kConnectTimeoutSeconds = 60;

struct Transfer {
  HttpCall call;
  std::unique_ptr<CURL, void (*)(CURL*)> handle{curl_easy_init(), curl_easy_cleanup};
  std::string kept;

  long status() const {
    long code = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_RESPONSE_CODE, &code);
    return code;
  }

  absl::StatusOr<std::string> Outcome(CURLcode result) {
    if (status() >= 300) return FailedPrecondition("HTTP {}: {}", status(), ErrorInBody(kept));
    if (result == CURLE_OK) return std::move(kept);
    // libcurl's longer messages hold timings, which would keep equal failures from being grouped.
    long os_error = 0;
    curl_easy_getinfo(handle.get(), CURLINFO_OS_ERRNO, &os_error);
    if (os_error == 0) return Unavailable("{}", curl_easy_strerror(result));
    return Unavailable("{}: {}", curl_easy_strerror(result),
                       std::strerror(static_cast<int>(os_error)));
  }
};

size_t OnBytes(char* bytes, size_t /*one*/, size_t count, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  if (transfer.call.on_bytes && transfer.status() < 300) {
    transfer.call.on_bytes({bytes, count});
    return count;
  }
  transfer.kept.append(bytes, count);
  return transfer.kept.size() <= kMaxKeptBytes ? count : 0;
}

std::string BaseUrl(const BenchFlags& flags) {
  if (flags.base_url.empty()) {
    const bool is_ipv6 = flags.host.find(':') != std::string::npos && flags.host[0] != '[';
    const bool secure = !flags.ssl.certificate.empty() || !flags.ssl.authorities.empty();
    return fmt::format("{}://{}:{}", secure ? "https" : "http",
                       is_ipv6 ? "[" + flags.host + "]" : flags.host, flags.port);
  }
  std::string url = flags.base_url.substr(0, flags.base_url.find_last_not_of('/') + 1);
  // OpenAI's clients are given a base with this ending, and every path here has it already.
  if (url.ends_with("/v1")) url.resize(url.size() - 3);
  return url;
}

// A --header replaces the one of its name.
curl_slist* NewHeaders(const BenchFlags& flags) {
  std::map<std::string, std::string> values = {{"content-type", "application/json"},
                                               {"expect", ""}};  // which would cost a round trip
  if (flags.api_key) values["authorization"] = "Bearer " + *flags.api_key;
  for (const std::string& header : flags.headers) {
    const size_t sign = header.find('=');
    values[absl::AsciiStrToLower(header.substr(0, sign))] = header.substr(sign + 1);
  }
  curl_slist* headers = nullptr;
  for (const auto& [name, value] : values) {
    headers = curl_slist_append(headers, fmt::format("{}: {}", name, value).c_str());
  }
  return headers;
}

// libcurl says which sockets it waits for, and epoll which of them are ready. curl_multi_poll would
// visit every stream for each token.
class CurlPool final : public HttpPool {
 public:
  CurlPool(const BenchFlags& flags, int epoll)
      : flags_(flags), base_url_(BaseUrl(flags)), epoll_(epoll), headers_(NewHeaders(flags)) {
    CONCLAVE_CHECK(multi_ != nullptr);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETFUNCTION, WatchSocket);
    curl_multi_setopt(multi_, CURLMOPT_SOCKETDATA, this);
    curl_multi_setopt(multi_, CURLMOPT_TIMERFUNCTION, SetTimer);
    curl_multi_setopt(multi_, CURLMOPT_TIMERDATA, this);
  }

  ~CurlPool() override {
    for (const auto& [handle, transfer] : transfers_) curl_multi_remove_handle(multi_, handle);
    transfers_.clear();
    curl_multi_cleanup(multi_);
    curl_slist_free_all(headers_);
    close(epoll_);
  }

  const std::string& base_url() const override { return base_url_; }
  int in_flight() const override { return static_cast<int>(transfers_.size()); }

  void Start(HttpCall call) override {
    auto transfer = std::make_unique<Transfer>();
    transfer->call = std::move(call);
    CURL* const handle = transfer->handle.get();
    CONCLAVE_CHECK(handle != nullptr);
    Configure(handle);
    curl_easy_setopt(handle, CURLOPT_URL, (base_url_ + transfer->call.path).c_str());
    if (const std::optional<std::string>& body = transfer->call.body) {
      curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(body->size()));
      curl_easy_setopt(handle, CURLOPT_POSTFIELDS, body->data());
    }
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, OnBytes);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, transfer.get());
    transfers_[handle] = std::move(transfer);
    CONCLAVE_CHECK(curl_multi_add_handle(multi_, handle) == CURLM_OK);
  }

  void Advance(BenchClock::time_point deadline) override {
    const BenchClock::time_point now = BenchClock::now();
    const auto wait = std::clamp(std::min(deadline, timer_), now, now + std::chrono::seconds(1));
    std::array<epoll_event, 256> events;
    const int count = epoll_wait(
        epoll_, events.data(), events.size(),
        static_cast<int>(std::chrono::ceil<std::chrono::milliseconds>(wait - now).count()));
    int running = 0;
    for (const epoll_event& event : std::span(events).first(std::max(count, 0))) {
      const int ready =
          ((event.events & (EPOLLIN | EPOLLERR | EPOLLHUP)) != 0 ? CURL_CSELECT_IN : 0) |
          ((event.events & EPOLLOUT) != 0 ? CURL_CSELECT_OUT : 0);
      curl_multi_socket_action(multi_, event.data.fd, ready, &running);
    }
    if (timer_ <= BenchClock::now()) {
      timer_ = BenchClock::time_point::max();
      curl_multi_socket_action(multi_, CURL_SOCKET_TIMEOUT, 0, &running);
    }
    EndFinishedCalls();
  }

 private:
  static int WatchSocket(CURL* /*handle*/, curl_socket_t socket, int what, void* context,
                         void* /*socket_context*/) {
    const int epoll = static_cast<CurlPool*>(context)->epoll_;
    epoll_event event = {.data = {.fd = socket}};
    if ((what & CURL_POLL_IN) != 0) event.events |= EPOLLIN;
    if ((what & CURL_POLL_OUT) != 0) event.events |= EPOLLOUT;
    if (what == CURL_POLL_REMOVE) {
      epoll_ctl(epoll, EPOLL_CTL_DEL, socket, nullptr);
    } else if (epoll_ctl(epoll, EPOLL_CTL_MOD, socket, &event) != 0) {
      epoll_ctl(epoll, EPOLL_CTL_ADD, socket, &event);
    }
    return 0;
  }

  static int SetTimer(CURLM* /*multi*/, long milliseconds, void* context) {
    static_cast<CurlPool*>(context)->timer_ =
        milliseconds < 0 ? BenchClock::time_point::max()
                         : BenchClock::now() + std::chrono::milliseconds(milliseconds);
    return 0;
  }

  void Configure(CURL* handle) const {
    curl_easy_setopt(handle, CURLOPT_USERAGENT, "conclave-bench");
    curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR, "http,https");
    // A proxy would be measured too, and HTTP/2 would put many streams in one queue.
    curl_easy_setopt(handle, CURLOPT_PROXY, "");
    curl_easy_setopt(handle, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers_);
    curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, kConnectTimeoutSeconds);
    curl_easy_setopt(handle, CURLOPT_TIMEOUT, long{flags_.request_timeout_seconds});
    const auto set_path = [&](CURLoption option, const std::string& path) {
      if (!path.empty()) curl_easy_setopt(handle, option, path.c_str());
    };
    set_path(CURLOPT_CAINFO, flags_.ssl.authorities);
    set_path(CURLOPT_SSLCERT, flags_.ssl.certificate);
    set_path(CURLOPT_SSLKEY, flags_.ssl.key);
    if (flags_.insecure) {
      curl_easy_setopt(handle, CURLOPT_SSL_VERIFYPEER, 0L);
      curl_easy_setopt(handle, CURLOPT_SSL_VERIFYHOST, 0L);
    }
  }

  void EndFinishedCalls() {
    int left = 0;
    while (const CURLMsg* message = curl_multi_info_read(multi_, &left)) {
      const CURLcode result = message->data.result;
      const auto ended = transfers_.extract(message->easy_handle);
      curl_multi_remove_handle(multi_, ended.key());
      ended.mapped()->call.on_end(ended.mapped()->Outcome(result));
    }
  }

  const BenchFlags flags_;
  const std::string base_url_;
  const int epoll_;
  curl_slist* const headers_;
  CURLM* const multi_ = curl_multi_init();
  BenchClock::time_point timer_ = BenchClock::time_point::max();
  std::unordered_map<CURL*, std::unique_ptr<Transfer>> transfers_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<HttpPool>> HttpPool::Create(const BenchFlags& flags) {
  RETURN_IF_ERROR(ReadSslFiles(flags.ssl).status());
  CONCLAVE_CHECK(curl_global_init(CURL_GLOBAL_DEFAULT) == CURLE_OK);
  const int epoll = epoll_create1(EPOLL_CLOEXEC);
  if (epoll < 0) return ResourceExhausted("cannot watch sockets: {}", std::strerror(errno));
  return std::make_unique<CurlPool>(flags, epoll);
}

}  // namespace conclave::cli
