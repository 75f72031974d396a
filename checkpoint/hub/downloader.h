// Brings files of one commit into the cache: locked, resumed, retried and verified.
#pragma once

#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/hub/partial_blob.h"
#include "checkpoint/hub/repository.h"

namespace conclave::checkpoint {

class Downloader {
 public:
  // Every argument must outlive the downloader.
  Downloader(Repository& repository, const HubCache& cache, const std::string& commit,
             const RemoteFiles& files, const ProgressCallback& on_progress);

  // Those of `names` that the snapshot lacks. All must be in `files`.
  std::vector<std::string> Missing(const std::vector<std::string>& names) const;
  // Fetches those, in order.
  absl::Status Download(const std::vector<std::string>& names);

 private:
  using Clock = std::chrono::steady_clock;

  bool IsInSnapshot(const std::string& name) const;
  absl::Status CheckFreeSpace(const std::vector<std::string>& names) const;
  absl::Status DownloadFile(const std::string& name);
  absl::Status DownloadBlob(const RemoteFile& file, PartialBlob& partial);
  // Fills `partial` from its first `bytes` bytes to the end.
  absl::Status Complete(const RemoteFile& file, PartialBlob& partial, uint64_t bytes);
  absl::Status Verify(const RemoteFile& file, PartialBlob& partial);

  // These return kCancelled when the callback says so. `bytes` counts within the current file.
  absl::Status Report(uint64_t bytes);
  absl::Status ReportWork(PartialBlob& partial, uint64_t bytes);

  Repository& repository_;
  const HubCache& cache_;
  const std::string& commit_;
  const RemoteFiles& files_;
  const ProgressCallback& on_progress_;

  std::string current_name_;
  uint64_t finished_bytes_ = 0;
  uint64_t total_bytes_ = 0;
  Clock::time_point next_report_;
};

}  // namespace conclave::checkpoint
