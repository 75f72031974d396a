// A file is a header, a copy of each of the index's entries, and the ring. Nothing is synced: what
// a crash tears fails its check.
#include "worker/tiers/disk_log.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>
#include <xxhash.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include <spdlog/spdlog.h>

#include "base/printable.h"
#include "base/status.h"
#include "worker/host/shared_copy.h"

namespace conclave::worker {
namespace {

constexpr uint64_t kHeaderBytes = 4096;
constexpr uint64_t kDefaultDiskBytes = uint64_t{64} << 30;
constexpr uint64_t kDefaultPartsOfADisk = 4;
constexpr size_t kEntriesReadAtOnce = 1 << 15;

struct SavedEntry {
  PageLog::Entry entry;
  uint64_t check = 0;

  static SavedEntry Of(PageLog::Entry entry) { return {entry, XXH3_64bits(&entry, sizeof entry)}; }
  PageLog::Entry Checked() const { return check == Of(entry).check ? entry : PageLog::Entry(); }
};

// pread or pwrite, for the whole of `bytes`.
bool TransferAll(auto transfer, int file, uint64_t offset, auto bytes) {
  while (!bytes.empty()) {
    const ssize_t done =
        TEMP_FAILURE_RETRY(transfer(file, bytes.data(), bytes.size(), static_cast<off_t>(offset)));
    if (done <= 0) return false;
    bytes = bytes.subspan(done);
    offset += done;
  }
  return true;
}

class TierFile final : public PageLog::Medium {
 public:
  static absl::StatusOr<std::unique_ptr<TierFile>> Open(const std::filesystem::path& folder,
                                                        uint64_t number, PageLog::Shape shape) {
    const std::filesystem::path path = folder / fmt::format("pages-{}", number);
    const int descriptor =
        open(path.c_str(), O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, S_IRUSR | S_IWUSR);
    if (descriptor < 0)
      return absl::ErrnoToStatus(errno, "cannot open " + Printable(path.string()));
    std::unique_ptr<TierFile> file(new TierFile(descriptor, Printable(path.string()), shape));
    struct stat about = {};
    if (fstat(descriptor, &about) != 0 || !S_ISREG(about.st_mode) || about.st_uid != geteuid() ||
        about.st_nlink != 1 || fchmod(descriptor, S_IRUSR | S_IWUSR) != 0) {
      return FailedPrecondition("{} is not a plain file that this user alone owns", file->name_);
    }
    return file;
  }

  TierFile(const TierFile&) = delete;
  TierFile& operator=(const TierFile&) = delete;
  ~TierFile() override { close(descriptor_); }

  // F_WRLCK or F_RDLCK, of which one replaces the other at once. False if another's is in the way.
  absl::StatusOr<bool> TryLock(int16_t type) const {
    struct flock whole = {.l_type = type, .l_whence = SEEK_SET};
    if (fcntl(descriptor_, F_OFD_SETLK, &whole) == 0) return true;
    if (errno == EAGAIN || errno == EACCES) return false;
    return absl::ErrnoToStatus(errno, "cannot lock " + name_);
  }

  absl::Status EmptyUnlessHeaded(const std::string& header) const {
    std::string found(header.size(), '\0');
    if (TransferAll(pread, descriptor_, 0, std::span(found)) && found == header) {
      return absl::OkStatus();
    }
    if (lseek(descriptor_, 0, SEEK_END) > 0) {
      spdlog::info("{} is emptied: it is not of this checkpoint, build and settings", name_);
    }
    if (ftruncate(descriptor_, 0) == 0 && TransferAll(pwrite, descriptor_, 0, std::span(header))) {
      return absl::OkStatus();
    }
    return absl::ErrnoToStatus(errno, "cannot write " + name_);
  }

  void FormatTable(std::span<std::byte> table) const {
    std::vector<SavedEntry> saved(std::min<uint64_t>(kEntriesReadAtOnce, shape_.entries));
    PageLog::Format(table, shape_, [&](uint64_t index) {
      if (index % saved.size() == 0) {
        // The file ends with the last that was written.
        std::ranges::fill(saved, SavedEntry());
        TransferAll(pread, descriptor_, OffsetOf(index), std::as_writable_bytes(std::span(saved)));
      }
      return saved[index % saved.size()].Checked();
    });
  }

  bool Read(uint64_t offset, std::span<std::byte> to) override {
    return TransferAll(pread, descriptor_, OffsetOf(shape_.entries) + offset, to);
  }

  bool Write(uint64_t offset, std::span<const std::byte> from) override {
    if (TransferAll(pwrite, descriptor_, OffsetOf(shape_.entries) + offset, from)) return true;
    const absl::Status failure = absl::ErrnoToStatus(errno, "cannot write " + name_);
    if (!has_warned_.exchange(true)) spdlog::warn("{}; pages are not kept", Message(failure));
    return false;
  }

  void Save(uint64_t index, PageLog::Entry entry) override {
    const SavedEntry saved = SavedEntry::Of(entry);
    TransferAll(pwrite, descriptor_, OffsetOf(index), std::as_bytes(std::span(&saved, 1)));
  }

  static uint64_t OffsetOf(uint64_t entry) { return kHeaderBytes + entry * sizeof(SavedEntry); }

 private:
  TierFile(int descriptor, std::string name, PageLog::Shape shape)
      : descriptor_(descriptor), name_(std::move(name)), shape_(shape) {}

  const int descriptor_;
  const std::string name_;
  const PageLog::Shape shape_;
  std::atomic<bool> has_warned_ = false;
};

}  // namespace

absl::StatusOr<uint64_t> PrepareTierFolder(const std::filesystem::path& folder) {
  std::error_code error;
  if (std::filesystem::create_directories(folder, error)) {
    std::filesystem::permissions(folder, std::filesystem::perms::owner_all, error);
  }
  const uint64_t capacity = error ? 0 : std::filesystem::space(folder, error).capacity;
  if (!error) return std::min(kDefaultDiskBytes, capacity / kDefaultPartsOfADisk);
  return FailedPrecondition("cannot use the folder {}: {}", Printable(folder.string()),
                            error.message());
}

absl::StatusOr<std::unique_ptr<PageLog>> OpenDiskLog(const std::filesystem::path& folder,
                                                     std::string_view identity, uint64_t bytes,
                                                     size_t page_bytes) {
  PageLog::Shape shape = PageLog::Shape::For(bytes, page_bytes);
  const uint64_t before_ring = TierFile::OffsetOf(shape.entries);
  if (bytes <= before_ring + page_bytes) {
    return InvalidArgument("{} has no room for a page of {}", PrintableBytes(bytes),
                           PrintableBytes(page_bytes));
  }
  shape.ring_bytes = bytes - before_ring;
  const std::string header =
      fmt::format("conclave pages {} {} {}\n", identity, shape.ring_bytes, shape.entries);
  struct stat place = {};
  if (stat(folder.c_str(), &place) != 0) {
    return absl::ErrnoToStatus(errno, "cannot open " + Printable(folder.string()));
  }

  // The shared memory is the table, and then the file's number.
  std::unique_ptr<TierFile> file;
  uint64_t number = 0;
  const auto choose_file = [&](std::span<std::byte> memory) -> absl::Status {
    for (;; ++number) {
      ASSIGN_OR_RETURN(file, TierFile::Open(folder, number, shape));
      ASSIGN_OR_RETURN(const bool is_free, file->TryLock(F_WRLCK));
      if (is_free) break;
    }
    RETURN_IF_ERROR(file->EmptyUnlessHeaded(header));
    file->FormatTable(memory);
    std::memcpy(&memory[shape.table_bytes()], &number, sizeof number);
    return file->TryLock(F_RDLCK).status();
  };
  ASSIGN_OR_RETURN(std::shared_ptr<std::byte> table,
                   SharedCopy(fmt::format("{} {} {}", place.st_dev, place.st_ino, header),
                              shape.table_bytes() + sizeof number, choose_file));
  if (file == nullptr) {
    std::memcpy(&number, table.get() + shape.table_bytes(), sizeof number);
    ASSIGN_OR_RETURN(file, TierFile::Open(folder, number, shape));
    RETURN_IF_ERROR(file->TryLock(F_RDLCK).status());
  }
  return std::make_unique<PageLog>(std::move(table), shape, std::move(file));
}

}  // namespace conclave::worker
