#include "worker/tiers/host_log.h"

#include <algorithm>
#include <utility>

#include "base/status.h"
#include "worker/host/shared_copy.h"

namespace conclave::worker {
namespace {

class HostMedium final : public PageLog::Medium {
 public:
  explicit HostMedium(std::shared_ptr<std::byte> ring) : ring_(std::move(ring)) {}

  bool Read(uint64_t offset, std::span<std::byte> to) override {
    std::copy_n(ring_.get() + offset, to.size(), to.data());
    return true;
  }
  bool Write(uint64_t offset, std::span<const std::byte> from) override {
    std::ranges::copy(from, ring_.get() + offset);
    return true;
  }

 private:
  std::shared_ptr<std::byte> ring_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<PageLog>> OpenHostLog(std::string_view name, PageLog::Shape shape) {
  const auto format = [&](std::span<std::byte> memory) {
    PageLog::Format(memory, shape, [](uint64_t /*index*/) { return PageLog::Entry(); });
    return absl::OkStatus();
  };
  ASSIGN_OR_RETURN(const std::shared_ptr<std::byte> memory,
                   SharedCopy(fmt::format("host tier {} {}", shape.entries, name),
                              shape.table_bytes() + shape.ring_bytes, format));
  std::shared_ptr<std::byte> ring(memory, memory.get() + shape.table_bytes());
  return std::make_unique<PageLog>(memory, shape, std::make_unique<HostMedium>(std::move(ring)));
}

}  // namespace conclave::worker
