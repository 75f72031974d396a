#include "checkpoint/hub/header_copies.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <system_error>
#include <thread>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/files/open_file.h"
#include "checkpoint/files/safetensors.h"

namespace conclave::checkpoint {
namespace {

constexpr size_t kConnections = 16;
constexpr int kMaxAttempts = 4;
constexpr std::chrono::milliseconds kFirstHeaderRetryDelay(250);

absl::StatusOr<OpenFile> CreateSparseFile(const std::filesystem::path& path, uint64_t bytes) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  // O_EXCL keeps a name from the server from reaching through a link into the cache.
  ASSIGN_OR_RETURN(const OpenFile created, OpenFile::Open(path, O_WRONLY | O_CREAT | O_EXCL));
  RETURN_IF_ERROR(created.Resize(bytes));
  return OpenFile::Open(path, O_RDWR);
}

// Copies files one after another, over one connection.
class HeaderCopier {
 public:
  HeaderCopier(const Repository& repository, const std::string& commit,
               std::atomic<uint64_t>& total_bytes)
      : repository_(repository.WithOwnConnection()), commit_(commit), total_bytes_(total_bytes) {}

  absl::Status Copy(const std::string& name, uint64_t bytes, const std::filesystem::path& folder) {
    ASSIGN_OR_RETURN(const OpenFile copy, CreateSparseFile(folder / name, bytes));
    const uint64_t opening = std::min(bytes, kSafetensorsOpeningBytes);
    RETURN_IF_ERROR(CopyRange(name, 0, opening, copy));
    const uint64_t end = FindSafetensorsData(copy).value_or(0);
    RETURN_IF_ERROR(CheckTotalHeaderBytes(total_bytes_ += end));
    return CopyRange(name, opening, end, copy);
  }

 private:
  absl::Status CopyRange(const std::string& name, uint64_t next, uint64_t end,
                         const OpenFile& copy) {
    HttpRequest request = {.end_byte = end};
    request.on_body = [&](uint64_t offset, std::string_view piece) {
      const std::string_view wanted = piece.substr(0, end - offset);
      RETURN_IF_ERROR(copy.WriteAt(offset, wanted));
      next = std::max<uint64_t>(next, offset + wanted.size());
      // A server that ignores the range would go on to send the weights.
      return wanted.size() < piece.size() ? Cancelled("the range is complete") : absl::OkStatus();
    };
    for (int attempt = 1; next < end; ++attempt) {
      request.first_byte = next;
      absl::Status status = repository_.Fetch(commit_, name, request);
      if (next == end) break;
      if (status.ok()) {
        status = Unavailable("expected {} bytes, found {}. Try again later", end, next);
      }
      if (!absl::IsUnavailable(status) || attempt == kMaxAttempts) return status;
      std::this_thread::sleep_for(kFirstHeaderRetryDelay * attempt);
    }
    return absl::OkStatus();
  }

  Repository repository_;
  const std::string& commit_;
  std::atomic<uint64_t>& total_bytes_;
};

}  // namespace

absl::Status CopyHeaders(const Repository& repository, const std::string& commit,
                         const RemoteFiles& files, const std::vector<std::string>& names,
                         const std::filesystem::path& folder) {
  std::vector<absl::Status> results(names.size());
  std::atomic<size_t> next = 0;
  std::atomic<uint64_t> total_bytes = 0;
  const auto copy_some = [&] {
    HeaderCopier copier(repository, commit, total_bytes);
    for (size_t i = next++; i < names.size(); i = next++) {
      results[i] = copier.Copy(names[i], files.at(names[i]).bytes, folder);
      if (!results[i].ok()) next = names.size();
    }
  };
  std::vector<std::thread> threads(std::min(kConnections, names.size()));
  for (std::thread& thread : threads) thread = std::thread(copy_some);
  for (std::thread& thread : threads) thread.join();

  for (size_t i = 0; i < names.size(); ++i) {
    RETURN_IF_ERROR(WithContext(results[i], Printable(names[i])));
  }
  return absl::OkStatus();
}

}  // namespace conclave::checkpoint
