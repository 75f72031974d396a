// A blob that is being written. On Lustre and some NFS mounts the cache's locks exclude nobody, so
// each writer has a file of its own, and shows that it is alive by touching it:
//
//   HASH.conclave-XXXXXXXX.incomplete    some process's, unless it has been still for a while
//   HASH.incomplete                      left for whoever comes next
#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <utility>

#include <absl/status/statusor.h>

#include "checkpoint/files/open_file.h"
#include "checkpoint/hub/rate_limit.h"

namespace conclave::checkpoint {

// How much of the blob is on disk already, in anyone's file.
uint64_t BytesWritten(const std::filesystem::path& blob);

class PartialBlob {
 public:
  // Waits while another process writes the blob, and takes over what a dead one has left. Returns
  // null if the blob has its `bytes` by then.
  static absl::StatusOr<std::unique_ptr<PartialBlob>> Claim(const std::filesystem::path& blob,
                                                            uint64_t bytes, const Tick& tick);

  PartialBlob(std::filesystem::path blob, uint64_t bytes, std::filesystem::path path, OpenFile file)
      : blob_(std::move(blob)), bytes_(bytes), path_(std::move(path)), file_(std::move(file)) {}
  PartialBlob(const PartialBlob&) = delete;
  PartialBlob& operator=(const PartialBlob&) = delete;
  // Leaves an unfinished file for a later download.
  ~PartialBlob();

  const OpenFile& file() const { return file_; }

  // These return kAborted when another process has taken over or finished. Claim again then.
  // The first must be called every second or so.
  absl::Status KeepAlive();
  absl::Status Clear();
  absl::Status Publish();

 private:
  const std::filesystem::path blob_;
  const uint64_t bytes_;
  const std::filesystem::path path_;
  const OpenFile file_;
  std::chrono::steady_clock::time_point next_touch_;
};

}  // namespace conclave::checkpoint
