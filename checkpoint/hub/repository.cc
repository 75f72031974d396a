#include "checkpoint/hub/repository.h"

#include <algorithm>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <nlohmann/json.hpp>

#include "base/json.h"
#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/weight_files.h"

namespace conclave::checkpoint {
namespace {

constexpr size_t kMaxPageBytes = 64 << 20;
constexpr int kMaxPages = 1000;
constexpr int kQueryAttempts = 3;
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 44;

bool IsHash(std::string_view text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == text.npos;
}

bool IsNamePart(std::string_view part) {
  const auto is_word = [](char symbol) { return absl::ascii_isalnum(symbol) || symbol == '_'; };
  const auto is_allowed = [&](char symbol) {
    return is_word(symbol) || symbol == '-' || symbol == '.';
  };
  // The cache's folders use "--" as their separator.
  return !part.empty() && part.size() <= 96 && is_word(part.front()) && is_word(part.back()) &&
         std::ranges::all_of(part, is_allowed) && part.find("--") == part.npos &&
         part.find("..") == part.npos;
}

std::string TextAt(const Json& object, const char* key) {
  const auto value = object.find(key);
  return value != object.end() && value->is_string() ? value->get<std::string>() : "";
}

void AddFile(const Json& entry, RemoteFiles& files) {
  const std::string path = TextAt(entry, "path");
  const auto size = entry.find("size");
  if (TextAt(entry, "type") != "file" || !StaysInsideFolder(path) || size == entry.end() ||
      !size->is_number_unsigned() || size->get<uint64_t>() > kMaxFileBytes) {
    return;
  }
  const auto lfs = entry.find("lfs");
  const bool is_in_lfs = lfs != entry.end() && lfs->is_object();
  const std::string hash = TextAt(is_in_lfs ? *lfs : entry, "oid");
  // The hash becomes a file's name.
  files[path] = {.bytes = size->get<uint64_t>(),
                 .hash = IsHash(hash, is_in_lfs ? kSha256Digits : kSha1Digits) ? hash : ""};
}

// The query of the next page's address, or nothing after the last page. The rest of that address
// is ignored: a mirror passes on the origin's, and the token must not follow it there.
std::string NextQuery(std::string_view link) {
  const size_t relation = link.find("rel=\"next\"");
  if (relation == link.npos) return "";
  const size_t end = link.rfind('>', relation);
  const size_t start = link.rfind('?', end);
  return end == link.npos || start == link.npos ? "" : std::string(link.substr(start, end - start));
}

// Empty unless the ETag, such as W/"0123...", is a hash of one of the hub's two kinds.
std::string HashIn(std::string etag) {
  if (etag.starts_with("W/")) etag.erase(0, 2);
  std::erase(etag, '"');
  return IsHash(etag, kSha1Digits) || IsHash(etag, kSha256Digits) ? etag : "";
}

bool IsRateLimit(const HttpReply& reply) {
  return reply.status == 429 || (reply.status == 503 && reply.wait);
}

// Whether the server does not take such requests at all.
bool IsUnsupported(const HttpReply& reply) {
  return reply.status == 400 || reply.status == 405 || reply.status == 501;
}

}  // namespace

bool IsCommit(std::string_view text) { return IsHash(text, kSha1Digits); }

bool IsRepositoryName(std::string_view text) {
  const size_t slash = text.find('/');
  return slash != text.npos && IsNamePart(text.substr(0, slash)) &&
         IsNamePart(text.substr(slash + 1));
}

Repository::Repository(const HubSettings& settings, std::string name, bool is_patient, Tick on_wait)
    : settings_(settings),
      name_(std::move(name)),
      is_patient_(is_patient),
      on_wait_(std::move(on_wait)),
      http_(settings) {}

absl::StatusOr<std::string> Repository::ResolveCommit(const std::string& revision) {
  if (IsCommit(revision)) return revision;
  ASSIGN_OR_RETURN(const Page page, Query("revision/" + UrlEncoded(revision), revision));
  const absl::StatusOr<Json> facts = ParseJson(page.body);
  std::string commit = facts.ok() ? TextAt(*facts, "sha") : "";
  if (!IsCommit(commit)) return Nonsense("a commit");
  return commit;
}

absl::StatusOr<RemoteFiles> Repository::ListFiles(const std::string& commit) {
  RemoteFiles files;
  std::string query = "?recursive=true&expand=false";
  for (int pages = 0; !query.empty(); ++pages) {
    ASSIGN_OR_RETURN(const Page page, Query(fmt::format("tree/{}{}", commit, query), commit));
    const absl::StatusOr<Json> entries = ParseJson(page.body);
    if (!entries.ok() || !entries->is_array() || pages == kMaxPages) {
      return Nonsense("a list of files");
    }
    for (const Json& entry : *entries) AddFile(entry, files);
    query = NextQuery(page.link);
  }
  return files;
}

absl::StatusOr<std::string> Repository::CommitOfFile(const std::string& revision,
                                                     const std::string& file) {
  ASSIGN_OR_RETURN(const HttpReply reply, Head(revision, file));
  // The hub names the commit even where that lacks the file.
  if (reply.error_code != "EntryNotFound") RETURN_IF_ERROR(Explain(reply, revision));
  if (IsCommit(revision)) return revision;
  if (!IsCommit(reply.commit)) return Nonsense("a commit");
  return reply.commit;
}

absl::StatusOr<std::optional<RemoteFile>> Repository::FindFile(const std::string& commit,
                                                               const std::string& file) {
  ASSIGN_OR_RETURN(const HttpReply reply, Head(commit, file));
  if (reply.status == 404 && (!gave_reason_ || reply.error_code == "EntryNotFound"))
    return std::nullopt;
  RETURN_IF_ERROR(Explain(reply, commit));
  RemoteFile found = {.hash = HashIn(reply.etag)};
  if (!absl::SimpleAtoi(reply.size, &found.bytes) || found.bytes > kMaxFileBytes ||
      found.hash.empty()) {
    return Nonsense(fmt::format("the size and the hash of {}", Printable(file)));
  }
  return found;
}

absl::Status Repository::Fetch(const std::string& commit, const std::string& file,
                               HttpRequest request) {
  request.url = UrlOf(commit, file);
  request.timeout = settings_.download_timeout;
  ASSIGN_OR_RETURN(const HttpReply reply, Send(request, /*may_wait=*/true, request.on_tick));
  return Explain(reply, commit);
}

absl::StatusOr<Repository::Page> Repository::Query(const std::string& path,
                                                   std::string_view revision) {
  std::string body;
  const HttpRequest request = {
      .url = fmt::format("{}/api/models/{}/{}", settings_.endpoint, name_, path),
      .timeout = settings_.query_timeout,
      .on_body = [&](uint64_t offset, std::string_view bytes) {
        // Another attempt starts again.
        body.resize(offset);
        body += bytes;
        return body.size() <= kMaxPageBytes ? absl::OkStatus() : Nonsense("a short reply");
      }};
  ASSIGN_OR_RETURN(const HttpReply reply, Ask(request));
  RETURN_IF_ERROR(Explain(reply, revision));
  return Page{.body = std::move(body), .link = reply.link};
}

absl::StatusOr<HttpReply> Repository::Head(const std::string& revision, const std::string& file) {
  return Ask({.url = UrlOf(revision, file), .is_head = true, .timeout = settings_.query_timeout});
}

std::string Repository::UrlOf(const std::string& revision, const std::string& file) const {
  return fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, name_, UrlEncoded(revision),
                     UrlEncoded(file, "/"));
}

absl::StatusOr<HttpReply> Repository::Ask(const HttpRequest& request) {
  for (int attempt = 1;; ++attempt) {
    absl::StatusOr<HttpReply> reply = Send(request, is_patient_, on_wait_);
    const bool may_pass = absl::IsUnavailable(reply.ok() ? Explain(*reply, "") : reply.status());
    if (!may_pass || !is_patient_ || attempt == kQueryAttempts) return reply;
    RETURN_IF_ERROR(Sleep(attempt * std::chrono::milliseconds(400), on_wait_));
  }
}

absl::StatusOr<HttpReply> Repository::Send(const HttpRequest& request, bool may_wait,
                                           const Tick& on_wait) {
  for (RateLimitWaits waits(settings_);;) {
    absl::StatusOr<HttpReply> reply = http_.Send(request);
    gave_reason_ = reply.ok() && !reply->error_code.empty();
    if (absl::IsUnavailable(reply.status())) {
      return Unavailable("cannot get {} from {}: {}. Check the network, or name a local folder",
                         name_, Printable(settings_.endpoint), Message(reply.status()));
    }
    if (!reply.ok() || !may_wait || !IsRateLimit(*reply)) return reply;
    RETURN_IF_ERROR(waits.Wait(reply->wait, on_wait));
  }
}

absl::Status Repository::Explain(const HttpReply& reply, std::string_view revision) const {
  if (reply.status / 100 == 2) return absl::OkStatus();
  const std::string endpoint = Printable(settings_.endpoint);
  const std::string_view about_token =
      settings_.token.empty() ? "set HF_TOKEN" : "check that your token may read it";
  if (reply.error_code == "GatedRepo") {
    return PermissionDenied("{0} is gated. Accept its terms at {1}/{0}, and {2}", name_, endpoint,
                            about_token);
  }
  if (reply.error_code == "RevisionNotFound") {
    return NotFound("{} has no branch, tag or commit named \"{}\"", name_, Printable(revision));
  }
  if (reply.error_code == "EntryNotFound") {
    return NotFound("{} lists the file for {}, but does not have it", endpoint, name_);
  }
  if (reply.status == 401 && !settings_.token.empty() && reply.error_code != "RepoNotFound") {
    return Unauthenticated("{} refused the token. Correct HF_TOKEN or the token file", endpoint);
  }
  // The hub does not tell a stranger whether a private repository exists.
  if (reply.status == 401 || reply.status == 404) {
    return NotFound(
        "{} is neither a folder here nor a repository at {}. Check the spelling; if it is private, "
        "{}",
        name_, endpoint, about_token);
  }
  if (reply.status == 403) {
    return PermissionDenied("{} refused access to {} (HTTP 403). Check the spelling, and {}",
                            endpoint, name_, about_token);
  }
  if (IsUnsupported(reply)) {
    return Unimplemented(
        "{0} answered HTTP {1} for {2}. Check HF_ENDPOINT, or fill the cache with `hf download "
        "{2}`",
        endpoint, reply.status, name_);
  }
  return Unavailable("{} answered HTTP {} for {}. Try again later", endpoint, reply.status, name_);
}

absl::Status Repository::Nonsense(std::string_view expected) const {
  return Unimplemented("expected {} from {}, found something else. Check HF_ENDPOINT and any proxy",
                       expected, Printable(settings_.endpoint));
}

}  // namespace conclave::checkpoint
