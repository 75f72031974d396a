#include "checkpoint/hub/http.h"

#include <algorithm>
#include <array>
#include <optional>

#include <absl/strings/ascii.h>
#include <curl/curl.h>
#include <re2/re2.h>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

constexpr long kMaxRedirects = 10;

CURL* NewHandle() {
  static const CURLcode initialized = curl_global_init(CURL_GLOBAL_DEFAULT);
  CURL* handle = initialized == CURLE_OK ? curl_easy_init() : nullptr;
  CONCLAVE_CHECK(handle != nullptr);
  return handle;
}

// These two describe the last reply, after any redirects.
int StatusOf(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

std::string HeaderOf(CURL* handle, const char* name) {
  curl_header* header = nullptr;
  const bool found = curl_easy_header(handle, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
  std::string value = found ? header->value : "";
  // Some versions of libcurl give an empty value as its line's ending.
  absl::StripAsciiWhitespace(&value);
  return value;
}

// From the first reply that has it, redirects included.
std::string FirstHeaderOf(CURL* handle, const char* name) {
  for (int reply = 0; reply <= kMaxRedirects; ++reply) {
    curl_header* header = nullptr;
    if (curl_easy_header(handle, name, 0, CURLH_HEADER, reply, &header) == CURLHE_OK) {
      return header->value;
    }
  }
  return "";
}

std::optional<std::chrono::seconds> StatedWait(CURL* handle) {
  // Such as "resolvers";r=0;t=55, for no requests left until 55 seconds from now.
  static const RE2 used_up(R"(;\s*r\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9}))");
  curl_off_t seconds = 0;
  if (!RE2::PartialMatch(HeaderOf(handle, "RateLimit"), used_up, &seconds)) {
    curl_easy_getinfo(handle, CURLINFO_RETRY_AFTER, &seconds);
  }
  if (seconds <= 0) return std::nullopt;
  return std::chrono::seconds(std::min<curl_off_t>(seconds, INT32_MAX));
}

HttpReply ReplyOf(CURL* handle, const HttpRequest& request) {
  HttpReply reply = {.status = StatusOf(handle),
                     .error_code = HeaderOf(handle, "X-Error-Code"),
                     .link = HeaderOf(handle, "Link"),
                     .wait = StatedWait(handle),
                     .commit = FirstHeaderOf(handle, "X-Repo-Commit"),
                     .etag = FirstHeaderOf(handle, "X-Linked-Etag"),
                     .size = FirstHeaderOf(handle, "X-Linked-Size")};
  // The redirect has said it all, and the address that it names may be signed only for GET.
  if (request.is_head && !reply.etag.empty() && !reply.size.empty()) reply.status = 200;
  if (reply.etag.empty()) reply.etag = FirstHeaderOf(handle, "ETag");
  if (reply.size.empty()) reply.size = HeaderOf(handle, "Content-Length");
  return reply;
}

struct Transfer {
  CURL* handle;
  const HttpRequest& request;
  std::optional<uint64_t> offset;
  absl::Status stopped;

  absl::Status Deliver(std::string_view bytes) {
    if (!offset) {
      offset = 0;
      if (StatusOf(handle) == 206) {
        const std::string range = HeaderOf(handle, "Content-Range");
        if (!range.starts_with(fmt::format("bytes {}-", request.first_byte))) {
          return Unavailable("asked for the bytes from {}, but was sent \"{}\"", request.first_byte,
                             Printable(range));
        }
        offset = request.first_byte;
      }
    }
    RETURN_IF_ERROR(request.on_body(*offset, bytes));
    *offset += bytes.size();
    return absl::OkStatus();
  }
};

size_t OnBody(char* bytes, size_t /*one*/, size_t count, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  if (StatusOf(transfer.handle) / 100 == 2) transfer.stopped = transfer.Deliver({bytes, count});
  return transfer.stopped.ok() ? count : 0;
}

int OnTick(void* context, curl_off_t /*download_total*/, curl_off_t /*downloaded*/,
           curl_off_t /*upload_total*/, curl_off_t /*uploaded*/) {
  auto& transfer = *static_cast<Transfer*>(context);
  if (transfer.stopped.ok() && transfer.request.on_tick)
    transfer.stopped = transfer.request.on_tick();
  return transfer.stopped.ok() ? 0 : 1;
}

void ApplySettings(CURL* handle, const HubSettings& settings) {
  curl_easy_setopt(handle, CURLOPT_USERAGENT, "conclave");
  curl_easy_setopt(handle, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(handle, CURLOPT_BUFFERSIZE, 512L << 10);
  curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 1L);
  curl_easy_setopt(handle, CURLOPT_MAXREDIRS, kMaxRedirects);
  curl_easy_setopt(handle, CURLOPT_PROTOCOLS_STR,
                   settings.endpoint.starts_with("https:") ? "https" : "http,https");
  if (!settings.ca_bundle.empty()) {
    curl_easy_setopt(handle, CURLOPT_CAINFO, settings.ca_bundle.c_str());
  }
  if (!settings.token.empty()) {
    // libcurl withholds credentials from any other origin that a redirect names.
    curl_easy_setopt(handle, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    curl_easy_setopt(handle, CURLOPT_XOAUTH2_BEARER, settings.token.c_str());
  }
}

}  // namespace

HttpClient::HttpClient(const HubSettings& settings)
    : settings_(settings), handle_(NewHandle(), curl_easy_cleanup) {}

absl::StatusOr<HttpReply> HttpClient::Send(const HttpRequest& request) {
  CURL* handle = handle_.get();
  Transfer transfer = {.handle = handle, .request = request};
  std::array<char, CURL_ERROR_SIZE> reason = {};
  const auto timeout = static_cast<long>(request.timeout.count());

  ApplySettings(handle, settings_);
  curl_easy_setopt(handle, CURLOPT_URL, request.url.c_str());
  if (request.is_head) curl_easy_setopt(handle, CURLOPT_NOBODY, 1L);
  if (!request.form.empty()) {
    curl_easy_setopt(handle, CURLOPT_POSTFIELDS, request.form.c_str());
    curl_easy_setopt(handle, CURLOPT_FOLLOWLOCATION, 0L);
  }
  if (request.first_byte > 0 || request.end_byte > 0) {
    const std::string last = request.end_byte > 0 ? std::to_string(request.end_byte - 1) : "";
    curl_easy_setopt(handle, CURLOPT_RANGE, fmt::format("{}-{}", request.first_byte, last).c_str());
  }
  curl_easy_setopt(handle, CURLOPT_CONNECTTIMEOUT, timeout);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_LIMIT, 1L);
  curl_easy_setopt(handle, CURLOPT_LOW_SPEED_TIME, timeout);
  curl_easy_setopt(handle, CURLOPT_ERRORBUFFER, reason.data());
  curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, OnBody);
  curl_easy_setopt(handle, CURLOPT_WRITEDATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_XFERINFOFUNCTION, OnTick);
  curl_easy_setopt(handle, CURLOPT_XFERINFODATA, &transfer);
  curl_easy_setopt(handle, CURLOPT_NOPROGRESS, 0L);

  const CURLcode result = curl_easy_perform(handle);
  HttpReply reply = ReplyOf(handle, request);
  // The options point at this function's variables. The connections stay.
  curl_easy_reset(handle);

  RETURN_IF_ERROR(transfer.stopped);
  if (result != CURLE_OK) {
    return Unavailable("{}",
                       Printable(reason[0] != '\0' ? reason.data() : curl_easy_strerror(result)));
  }
  return reply;
}

std::string UrlEncoded(std::string_view text, std::string_view kept) {
  std::string encoded;
  for (const char symbol : text) {
    const auto is_in = [&](std::string_view set) { return set.find(symbol) != set.npos; };
    if (absl::ascii_isalnum(symbol) || is_in("-._~") || is_in(kept)) {
      encoded += symbol;
    } else {
      encoded += fmt::format("%{:02X}", static_cast<unsigned char>(symbol));
    }
  }
  return encoded;
}

}  // namespace conclave::checkpoint
