#include "checkpoint/files/open_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "base/printable.h"
#include "base/status.h"

namespace conclave::checkpoint {

absl::StatusOr<OpenFile> OpenFile::Open(const std::filesystem::path& path, int flags) {
  OpenFile file(path, -1);
  // Without O_NONBLOCK, a named pipe in a file's place would make this wait for ever.
  file.descriptor_ = open(path.c_str(), flags | O_CLOEXEC | O_NOCTTY | O_NONBLOCK, 0666);
  struct stat facts = {};
  if (file.descriptor_ < 0 || fstat(file.descriptor_, &facts) != 0) return file.Error("open");
  if (!S_ISREG(facts.st_mode)) {
    return FailedPrecondition("{} is not a regular file", Printable(path.string()));
  }
  file.version_ = {
      .bytes = static_cast<uint64_t>(facts.st_size),
      .modified_nanoseconds = facts.st_mtim.tv_sec * 1'000'000'000 + facts.st_mtim.tv_nsec};
  return file;
}

OpenFile::OpenFile(std::filesystem::path path, int descriptor)
    : path_(std::move(path)), descriptor_(descriptor) {}

OpenFile::OpenFile(OpenFile&& other) noexcept
    : path_(std::move(other.path_)),
      descriptor_(std::exchange(other.descriptor_, -1)),
      version_(other.version_) {}

OpenFile::~OpenFile() {
  if (descriptor_ >= 0) close(descriptor_);
}

absl::Status OpenFile::ReadAt(uint64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Error("read");
    if (count == 0) return DataLoss("{} ends early, at byte {}", Printable(path_.string()), offset);
    offset += count;
    out = out.subspan(count);
  }
  return absl::OkStatus();
}

absl::StatusOr<MappedBytes> OpenFile::Map(uint64_t offset, uint64_t size) const {
  const uint64_t skipped = offset % sysconf(_SC_PAGESIZE);
  const size_t length = skipped + size;
  void* start = mmap(nullptr, length, PROT_READ, MAP_SHARED, descriptor_,
                     static_cast<off_t>(offset - skipped));
  if (start == MAP_FAILED) return Error("map");
  return MappedBytes{{static_cast<const std::byte*>(start),
                      [start, length](const std::byte* /*pages*/) { munmap(start, length); }},
                     skipped,
                     size};
}

absl::Status OpenFile::WriteAt(uint64_t offset, std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(descriptor_, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return Error("write");
    offset += count;
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

absl::Status OpenFile::Resize(uint64_t bytes) const {
  const bool resized = ftruncate(descriptor_, static_cast<off_t>(bytes)) == 0;
  return resized ? absl::OkStatus() : Error("resize");
}

absl::Status OpenFile::Sync() const {
  return fdatasync(descriptor_) == 0 ? absl::OkStatus() : Error("write");
}

bool OpenFile::TryLock() const {
  // Some network file systems have no locks. Nobody holds one there, so that counts as success.
  return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK;
}

absl::Status OpenFile::Error(std::string_view action) const {
  const int error = errno;
  const ErrorFactory& make = error == ENOENT ? NotFound : FailedPrecondition;
  return make("cannot {} {}: {}", action, Printable(path_.string()),
              std::generic_category().message(error));
}

}  // namespace conclave::checkpoint
