// System V's segments are the one kind that can be found by others and yet vanishes with its last
// user, and the size of /dev/shm does not limit them. Each ends in the hash of its name, which is
// written once it is full.
#include "worker/host/shared_copy.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdint>
#include <string>

#include <absl/cleanup/cleanup.h>

#include "base/digest.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

// Whoever shares the segments shares this folder too, so locking it leaves no file behind.
constexpr const char* kLockedFolder = "/dev/shm";

// Null if the segment is gone.
std::shared_ptr<std::byte> Attach(int segment) {
  void* start = shmat(segment, nullptr, 0);
  if (reinterpret_cast<intptr_t>(start) == -1) return nullptr;
  return {static_cast<std::byte*>(start), [](std::byte* attached) { shmdt(attached); }};
}

std::shared_ptr<std::byte> FindFull(size_t bytes, std::span<const std::byte> label) {
  shm_info all = {};
  const int last_index = shmctl(0, SHM_INFO, reinterpret_cast<shmid_ds*>(&all));
  for (int index = 0; index <= last_index; ++index) {
    shmid_ds about = {};
    const int segment = shmctl(index, SHM_STAT, &about);
    if (segment < 0 || about.shm_perm.cuid != geteuid() ||
        about.shm_segsz != bytes + label.size()) {
      continue;
    }
    std::shared_ptr<std::byte> memory = Attach(segment);
    if (memory && std::equal(label.begin(), label.end(), memory.get() + bytes)) return memory;
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<std::byte>> Create(size_t bytes) {
  constexpr const char* kFailure = "cannot allocate shared memory";
  const int segment = shmget(IPC_PRIVATE, bytes, 0600);
  if (segment < 0) return absl::ErrnoToStatus(errno, kFailure);
  // Linux lets others attach a removed segment for as long as anyone has it.
  const absl::Cleanup remove = [segment] { shmctl(segment, IPC_RMID, nullptr); };
  std::shared_ptr<std::byte> memory = Attach(segment);
  if (!memory) return absl::ErrnoToStatus(errno, kFailure);
  madvise(memory.get(), bytes, MADV_HUGEPAGE);
  return memory;
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> SharedCopy(
    std::string_view name, size_t bytes,
    absl::FunctionRef<absl::Status(std::span<std::byte>)> fill) {
  Digest digest(Digest::Algorithm::kSha256);
  digest.Add(name);
  const std::string hash = digest.Finish();
  const std::span<const std::byte> label = std::as_bytes(std::span(hash));

  const int lock = open(kLockedFolder, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  const absl::Cleanup unlock = [lock] { close(lock); };
  if (lock < 0 || TEMP_FAILURE_RETRY(flock(lock, LOCK_EX)) != 0) {
    return absl::ErrnoToStatus(errno, fmt::format("cannot lock {}", kLockedFolder));
  }
  if (std::shared_ptr<std::byte> found = FindFull(bytes, label)) return found;
  ASSIGN_OR_RETURN(std::shared_ptr<std::byte> memory, Create(bytes + label.size()));
  RETURN_IF_ERROR(fill({memory.get(), bytes}));
  std::ranges::copy(label, memory.get() + bytes);
  return memory;
}

}  // namespace conclave::worker
