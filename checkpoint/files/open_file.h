#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace conclave::checkpoint {

// Changes when a file is rewritten.
struct FileVersion {
  uint64_t bytes = 0;
  int64_t modified_nanoseconds = 0;

  bool operator==(const FileVersion&) const = default;
};

// Part of a file, in memory that all the processes which map it share.
struct MappedBytes {
  std::shared_ptr<const std::byte> pages;  // from the start of the page that holds the first byte
  size_t offset = 0;                       // of that byte
  size_t size = 0;

  std::span<const std::byte> all() const { return {pages.get(), offset + size}; }
};

// The descriptor of a regular file. Unlike a mapping, it turns a file that shrinks or a disk that
// fails into an error and not a signal. Errors name the file.
class OpenFile {
 public:
  // `flags` are those of open(2). The error is kNotFound only when the file does not exist.
  static absl::StatusOr<OpenFile> Open(const std::filesystem::path& path, int flags);

  OpenFile(OpenFile&& other) noexcept;
  OpenFile& operator=(OpenFile&&) = delete;
  ~OpenFile();

  // As it was when the file was opened.
  const FileVersion& version() const { return version_; }

  // Fills all of `out`.
  absl::Status ReadAt(uint64_t offset, std::span<std::byte> out) const;
  // It outlasts the descriptor. A page that can no longer be read then ends the process.
  absl::StatusOr<MappedBytes> Map(uint64_t offset, uint64_t size) const;
  absl::Status WriteAt(uint64_t offset, std::string_view bytes) const;
  // What it adds is a hole, which reads as zeros.
  absl::Status Resize(uint64_t bytes) const;
  absl::Status Sync() const;
  // Takes an exclusive flock(2) until the file is closed. False when another holds it.
  bool TryLock() const;

 private:
  OpenFile(std::filesystem::path path, int descriptor);

  // Describes errno.
  absl::Status Error(std::string_view action) const;

  std::filesystem::path path_;
  int descriptor_;
  FileVersion version_;
};

}  // namespace conclave::checkpoint
