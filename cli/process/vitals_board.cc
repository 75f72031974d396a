#include "cli/process/vitals_board.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "base/status.h"

namespace conclave::cli {
namespace {

absl::Status LastError() {
  return Internal("cannot share memory between workers: {}",
                  std::generic_category().message(errno));
}

}  // namespace

absl::StatusOr<std::unique_ptr<VitalsBoard>> VitalsBoard::Create(int count) {
  const int descriptor = memfd_create("conclave-vitals", MFD_CLOEXEC);
  if (ftruncate(descriptor, static_cast<off_t>(count * sizeof(worker::Vitals))) != 0)
    return LastError();
  ASSIGN_OR_RETURN(std::unique_ptr<VitalsBoard> board, Map(descriptor, count));
  std::ranges::uninitialized_default_construct(board->workers_);
  return board;
}

absl::StatusOr<std::unique_ptr<VitalsBoard>> VitalsBoard::Inherit(int count) {
  return Map(kInheritedDescriptor, count);
}

absl::StatusOr<std::unique_ptr<VitalsBoard>> VitalsBoard::Map(int descriptor, int count) {
  void* const memory = mmap(nullptr, count * sizeof(worker::Vitals), PROT_READ | PROT_WRITE,
                            MAP_SHARED, descriptor, 0);
  if (memory == MAP_FAILED) return LastError();
  return std::unique_ptr<VitalsBoard>(
      new VitalsBoard(descriptor, std::span(static_cast<worker::Vitals*>(memory), count)));
}

VitalsBoard::~VitalsBoard() {
  munmap(workers_.data(), workers_.size_bytes());
  close(descriptor_);
}

}  // namespace conclave::cli
