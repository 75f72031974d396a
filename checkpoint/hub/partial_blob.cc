#include "checkpoint/hub/partial_blob.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>
#include <map>
#include <random>
#include <system_error>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/weight_files.h"
#include "checkpoint/hub/cache.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kTouchInterval(250);
// Only changes are looked for, since the clocks of a cluster may disagree.
constexpr std::chrono::seconds kStillnessOfTheDead(4);
constexpr std::string_view kOwned = ".conclave-";

fs::path Unowned(const fs::path& blob) { return blob.string() + ".incomplete"; }

absl::Status Superseded() { return absl::AbortedError("another process has taken over"); }

std::map<fs::path, FileVersion> OwnedFiles(const fs::path& blob) {
  const std::string prefix = blob.filename().string().append(kOwned);
  std::map<fs::path, FileVersion> files;
  for (const std::string& name : ListFolder(blob.parent_path()).value_or(FileNames())) {
    if (!name.starts_with(prefix)) continue;
    // Opening makes NFS refresh what it has cached about the file.
    const fs::path path = blob.parent_path() / name;
    if (const auto file = OpenFile::Open(path, O_RDONLY); file.ok()) files[path] = file->version();
  }
  return files;
}

// Returns the files of dead writers once no live one is left.
absl::StatusOr<std::map<fs::path, FileVersion>> OutwaitWriters(const fs::path& blob,
                                                               const Tick& tick) {
  std::map<fs::path, FileVersion> files = OwnedFiles(blob);
  for (auto changed = Clock::now();
       !files.empty() && Clock::now() < changed + kStillnessOfTheDead;) {
    RETURN_IF_ERROR(Sleep(kTouchInterval, tick));
    if (const auto before = std::exchange(files, OwnedFiles(blob)); before != files) {
      changed = Clock::now();
    }
  }
  return files;
}

}  // namespace

uint64_t BytesWritten(const fs::path& blob) {
  uint64_t bytes = std::max(SizeOf(blob).value_or(0), SizeOf(Unowned(blob)).value_or(0));
  for (const auto& [path, version] : OwnedFiles(blob)) bytes = std::max(bytes, version.bytes);
  return bytes;
}

absl::StatusOr<std::unique_ptr<PartialBlob>> PartialBlob::Claim(const fs::path& blob,
                                                                uint64_t bytes, const Tick& tick) {
  if (SizeOf(blob) == bytes) return nullptr;
  ASSIGN_OR_RETURN(auto leftovers, OutwaitWriters(blob, tick));
  if (SizeOf(blob) == bytes) return nullptr;

  // The longest is kept. Of two processes that rename a file at once, only one succeeds.
  leftovers[Unowned(blob)] = {.bytes = SizeOf(Unowned(blob)).value_or(0)};
  const auto longest = std::ranges::max_element(
      leftovers, {}, [](const auto& leftover) { return leftover.second.bytes; });
  const fs::path path =
      fmt::format("{}{}{:08x}.incomplete", blob.string(), kOwned, std::random_device()());
  std::error_code ignored;
  fs::rename(longest->first, path, ignored);
  for (const auto& [other, version] : leftovers) fs::remove(other, ignored);

  ASSIGN_OR_RETURN(OpenFile file, OpenFile::Open(path, O_RDWR | O_CREAT));
  return std::make_unique<PartialBlob>(blob, bytes, path, std::move(file));
}

PartialBlob::~PartialBlob() {
  std::error_code ignored;
  if (SizeOf(blob_) != bytes_ && SizeOf(path_) > 0U) fs::rename(path_, Unowned(blob_), ignored);
  fs::remove(path_, ignored);
}

absl::Status PartialBlob::KeepAlive() {
  if (Clock::now() < next_touch_) return absl::OkStatus();
  next_touch_ = Clock::now() + kTouchInterval;
  const bool is_gone = utimensat(AT_FDCWD, path_.c_str(), nullptr, 0) != 0 && errno == ENOENT;
  return is_gone || SizeOf(blob_) == bytes_ ? Superseded() : absl::OkStatus();
}

absl::Status PartialBlob::Clear() {
  // Not if the file has become another's.
  next_touch_ = {};
  RETURN_IF_ERROR(KeepAlive());
  return file_.Resize(0);
}

absl::Status PartialBlob::Publish() {
  // After a power cut, a blob of the right size is trusted.
  RETURN_IF_ERROR(file_.Sync());
  // Unlike a rename, a link does not replace a whole blob that a server may be reading by now.
  std::error_code error;
  fs::create_hard_link(path_, blob_, error);
  if (!error || SizeOf(blob_) == bytes_) return absl::OkStatus();
  fs::rename(path_, blob_, error);
  if (!error) return absl::OkStatus();
  if (error == std::errc::no_such_file_or_directory) return Superseded();
  return FailedPrecondition("cannot rename {}: {}", Printable(path_.string()), error.message());
}

}  // namespace conclave::checkpoint
