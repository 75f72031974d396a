#include "checkpoint/hub/downloader.h"

#include <fcntl.h>

#include <algorithm>
#include <filesystem>
#include <iterator>
#include <optional>
#include <span>
#include <system_error>

#include "base/digest.h"
#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

constexpr std::chrono::milliseconds kReportInterval(100);
constexpr std::chrono::milliseconds kFirstRetryDelay(250);
constexpr int kMaxFruitlessRetries = 6;
// The hub's storage may refuse to send more than this in one reply, but serves ranges of any file.
constexpr uint64_t kMaxUnsplitBytes = 50'000'000'000;
constexpr uint64_t kRangeBytes = uint64_t{1} << 30;

// The end of the request that starts at `first_byte`, or 0 for the file's own.
uint64_t EndOfRange(const RemoteFile& file, uint64_t first_byte) {
  return file.bytes > kMaxUnsplitBytes ? std::min(first_byte + kRangeBytes, file.bytes) : 0;
}

}  // namespace

Downloader::Downloader(Repository& repository, const HubCache& cache, const std::string& commit,
                       const RemoteFiles& files, const ProgressCallback& on_progress)
    : repository_(repository),
      cache_(cache),
      commit_(commit),
      files_(files),
      on_progress_(on_progress) {}

std::vector<std::string> Downloader::Missing(const std::vector<std::string>& names) const {
  std::vector<std::string> missing;
  std::ranges::remove_copy_if(names, std::back_inserter(missing),
                              [&](const std::string& name) { return IsInSnapshot(name); });
  return missing;
}

absl::Status Downloader::Download(const std::vector<std::string>& names) {
  const std::vector<std::string> missing = Missing(names);
  // A complete cache may well be read-only.
  if (missing.empty()) return absl::OkStatus();

  RETURN_IF_ERROR(cache_.CreateFolders());
  RETURN_IF_ERROR(CheckFreeSpace(missing));
  for (const std::string& name : missing) total_bytes_ += files_.at(name).bytes;
  for (const std::string& name : missing) {
    current_name_ = name;
    RETURN_IF_ERROR(WithContext(DownloadFile(name), Printable(name)));
    finished_bytes_ += files_.at(name).bytes;
    next_report_ = {};
    RETURN_IF_ERROR(Report(0));
  }
  return absl::OkStatus();
}

bool Downloader::IsInSnapshot(const std::string& name) const {
  return SizeOf(cache_.Snapshot(commit_) / name) == files_.at(name).bytes;
}

absl::Status Downloader::CheckFreeSpace(const std::vector<std::string>& names) const {
  const fs::path blobs = cache_.Blob("").parent_path();
  std::error_code error;
  const fs::space_info space = fs::space(blobs, error);
  uint64_t needed = 0;
  for (const std::string& name : names) {
    const RemoteFile& file = files_.at(name);
    if (file.hash.empty()) continue;
    needed += file.bytes - std::min(BytesWritten(cache_.Blob(file.hash)), file.bytes);
  }
  const int percent = repository_.settings().reserve_percent;
  const uint64_t usable =
      space.available - std::min(space.available, space.capacity / 100 * percent);
  // Some file systems do not know their size.
  if (error || space.capacity == 0 || needed <= usable) return absl::OkStatus();
  return ResourceExhausted(
      "the download needs {:.1f} GB, but {} has {:.1f} GB free{}. Make room, or put the cache on "
      "another volume",
      static_cast<double>(needed) / 1e9, Printable(blobs.string()),
      static_cast<double>(usable) / 1e9,
      percent > 0 ? fmt::format(" beyond the {}% of CONCLAVE_DISK_RESERVE_PERCENT", percent) : "");
}

absl::Status Downloader::DownloadFile(const std::string& name) {
  const RemoteFile& file = files_.at(name);
  if (file.hash.empty()) {
    return PermissionDenied(
        "the hub gave no hash for the file. If the model is gated, accept its terms and set "
        "HF_TOKEN");
  }
  ASSIGN_OR_RETURN(const OpenFile lock, OpenFile::Open(cache_.Lock(file.hash), O_RDWR | O_CREAT));
  const fs::path blob = cache_.Blob(file.hash);
  const Tick watch = [&] { return Report(std::min(BytesWritten(blob), file.bytes)); };
  while (!lock.TryLock()) RETURN_IF_ERROR(Sleep(kReportInterval, watch));

  while (!IsInSnapshot(name)) {
    ASSIGN_OR_RETURN(const auto partial, PartialBlob::Claim(blob, file.bytes, watch));
    const absl::Status status = partial ? DownloadBlob(file, *partial) : absl::OkStatus();
    if (status.ok()) return cache_.Link(file.hash, commit_, name);
    if (!absl::IsAborted(status)) return status;
  }
  return absl::OkStatus();
}

absl::Status Downloader::DownloadBlob(const RemoteFile& file, PartialBlob& partial) {
  const auto finish_from = [&](uint64_t bytes) {
    absl::Status status = Complete(file, partial, bytes);
    if (status.ok()) status = Verify(file, partial);
    if (absl::IsDataLoss(status)) RETURN_IF_ERROR(partial.Clear());
    return status;
  };
  absl::Status status = finish_from(partial.file().version().bytes);
  // What an earlier run left may be the damaged part, so a fresh copy gets one chance.
  if (absl::IsDataLoss(status)) status = finish_from(0);
  RETURN_IF_ERROR(status);
  return partial.Publish();
}

absl::Status Downloader::Complete(const RemoteFile& file, PartialBlob& partial, uint64_t bytes) {
  const auto too_long = [&] {
    return DataLoss("expected {} bytes, found more. Check HF_ENDPOINT and any proxy", file.bytes);
  };
  if (bytes > file.bytes) return too_long();
  HttpRequest request = {.on_tick = [&] { return ReportWork(partial, bytes); }};
  request.on_body = [&](uint64_t offset, std::string_view piece) {
    if (offset + piece.size() > file.bytes) return too_long();
    RETURN_IF_ERROR(partial.KeepAlive());
    RETURN_IF_ERROR(partial.file().WriteAt(offset, piece));
    bytes = std::max<uint64_t>(bytes, offset + piece.size());
    return absl::OkStatus();
  };

  for (int retries = 0; bytes < file.bytes; ++retries) {
    request.first_byte = bytes;
    request.end_byte = EndOfRange(file, bytes);
    absl::Status status = repository_.Fetch(commit_, current_name_, request);
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    if (bytes == file.bytes) break;
    if (bytes > request.first_byte) retries = 0;
    if (retries == kMaxFruitlessRetries) {
      if (!status.ok()) return status;
      return Unavailable("expected {} bytes, found {}. Try again later", file.bytes, bytes);
    }
    RETURN_IF_ERROR(Sleep(kFirstRetryDelay * (1 << retries), request.on_tick));
  }
  return absl::OkStatus();
}

absl::Status Downloader::Verify(const RemoteFile& file, PartialBlob& partial) {
  const bool is_in_git = file.hash.size() == kSha1Digits;
  Digest digest(is_in_git ? Digest::Algorithm::kSha1 : Digest::Algorithm::kSha256);
  if (is_in_git) digest.Add(fmt::format("blob {}", file.bytes) + '\0');

  std::string chunk;
  for (uint64_t offset = 0; offset < file.bytes; offset += chunk.size()) {
    chunk.resize(std::min<uint64_t>(file.bytes - offset, 1 << 20));
    RETURN_IF_ERROR(partial.file().ReadAt(offset, std::as_writable_bytes(std::span(chunk))));
    digest.Add(chunk);
    RETURN_IF_ERROR(ReportWork(partial, file.bytes));
  }
  const std::string found = digest.Finish();
  if (found == file.hash) return absl::OkStatus();
  return DataLoss("expected the hash {}, found {}. Check HF_ENDPOINT and any proxy", file.hash,
                  found);
}

absl::Status Downloader::Report(uint64_t bytes) {
  const Clock::time_point now = Clock::now();
  if (!on_progress_ || now < next_report_) return absl::OkStatus();
  next_report_ = now + kReportInterval;
  const DownloadProgress progress = {
      .file = current_name_, .done_bytes = finished_bytes_ + bytes, .total_bytes = total_bytes_};
  return on_progress_(progress) ? absl::OkStatus() : Cancelled("the download was cancelled");
}

absl::Status Downloader::ReportWork(PartialBlob& partial, uint64_t bytes) {
  RETURN_IF_ERROR(partial.KeepAlive());
  return Report(bytes);
}

}  // namespace conclave::checkpoint
