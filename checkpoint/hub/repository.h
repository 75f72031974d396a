// One model repository, as the hub's HTTP interface shows it.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

#include "checkpoint/hub/http.h"
#include "checkpoint/hub/rate_limit.h"
#include "checkpoint/hub/settings.h"

namespace conclave::checkpoint {

struct RemoteFile {
  uint64_t bytes = 0;
  // The SHA-256 of a file in LFS, and Git's id of any other. Empty when the hub withholds it.
  std::string hash;
};

// Every name stays inside its folder.
using RemoteFiles = std::map<std::string, RemoteFile, std::less<>>;

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

bool IsCommit(std::string_view text);
// Whether `text` has the form "owner/name".
bool IsRepositoryName(std::string_view text);

// Rate limits are waited out. An error is kUnavailable when another try might succeed, and
// kDeadlineExceeded when a rate limit lasts too long.
class Repository {
 public:
  // `settings` must outlive the repository. Unless it `is_patient`, a query gets one attempt and
  // does not wait for a rate limit. `on_wait` is called while a query waits.
  Repository(const HubSettings& settings, std::string name, bool is_patient, Tick on_wait);

  // For another thread.
  Repository WithOwnConnection() const { return {settings_, name_, is_patient_, nullptr}; }

  const HubSettings& settings() const { return settings_; }
  // Whether the last reply had one of the hub's own error codes.
  bool gave_reason() const { return gave_reason_; }

  absl::StatusOr<std::string> ResolveCommit(const std::string& revision);
  absl::StatusOr<RemoteFiles> ListFiles(const std::string& commit);
  // These two need no /api/ on the server.
  absl::StatusOr<std::string> CommitOfFile(const std::string& revision, const std::string& file);
  absl::StatusOr<std::optional<RemoteFile>> FindFile(const std::string& commit,
                                                     const std::string& file);
  // Makes one attempt. Fills in the request's URL and timeout.
  absl::Status Fetch(const std::string& commit, const std::string& file, HttpRequest request);

 private:
  struct Page {
    std::string body;
    std::string link;
  };

  absl::StatusOr<Page> Query(const std::string& path, std::string_view revision);
  absl::StatusOr<HttpReply> Head(const std::string& revision, const std::string& file);
  std::string UrlOf(const std::string& revision, const std::string& file) const;
  // Sends a query again while the network or the server fails. These two give any other reply.
  absl::StatusOr<HttpReply> Ask(const HttpRequest& request);
  absl::StatusOr<HttpReply> Send(const HttpRequest& request, bool may_wait, const Tick& on_wait);
  // OK for a reply that succeeded.
  absl::Status Explain(const HttpReply& reply, std::string_view revision) const;
  absl::Status Nonsense(std::string_view expected) const;

  const HubSettings& settings_;
  std::string name_;
  bool is_patient_;
  Tick on_wait_;
  bool gave_reason_ = false;
  HttpClient http_;
};

}  // namespace conclave::checkpoint
