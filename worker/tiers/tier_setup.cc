#include "worker/tiers/tier_setup.h"

#include <algorithm>
#include <filesystem>
#include <set>
#include <utility>

#include <spdlog/spdlog.h>

#include "base/digest.h"
#include "base/printable.h"
#include "base/status.h"
#include "base/version.h"
#include "worker/host/host.h"
#include "worker/tiers/disk_log.h"
#include "worker/tiers/host_log.h"

namespace conclave::worker {
namespace {

// Of the memory that the ranks leave. The rest is for requests, buffers and the system.
constexpr double kMostOfSpareMemory = 0.75;

// The fingerprint only samples the weights, and an edit between two runs may miss the samples.
std::set<std::string> StampsOfWeightFiles(const std::filesystem::path& folder) {
  std::set<std::string> stamps;
  std::error_code ignored;
  for (const auto& file : std::filesystem::directory_iterator(folder, ignored)) {
    if (file.path().extension() != ".safetensors") continue;
    stamps.insert(fmt::format("{} {} {}\n", file.path().filename().string(),
                              file.file_size(ignored),
                              file.last_write_time(ignored).time_since_epoch().count()));
  }
  return stamps;
}

std::string IdentityOf(const TierSetup& setup) {
  const control::EngineSettings& settings = setup.settings;
  // The card or the instruction set decides the last bits. What follows it does not.
  const std::string_view device = setup.device.description();
  Digest digest(Digest::Algorithm::kSha256);
  digest.Add(fmt::format("{} {} {} {} {} {} {} {} {}\n", BuildId(), setup.checkpoint.fingerprint(),
                         device.substr(0, device.find(',')), settings.deterministic(),
                         settings.round_activations(), settings.dummy_weights(),
                         settings.cache_type(), setup.layout.block_tokens, setup.layout.lookahead));
  for (const std::string& stamp : StampsOfWeightFiles(setup.checkpoint.folder())) digest.Add(stamp);
  return digest.Finish();
}

// What a block adds to a tier, shared out among the pages that it adds.
size_t UsualPageBytes(const CacheLayout& layout) {
  const auto pages = std::ranges::count_if(
      layout.pools, [&](const PoolLayout& pool) { return !layout.IsFixedState(pool); });
  if (pages == 0) return layout.pools.front().page_bytes;
  return layout.BytesPerToken() * layout.block_tokens / pages;
}

uint64_t HostTierBytes(const TierSetup& setup) {
  const control::Offloading& asked = setup.settings.offloading();
  const double ranks = setup.neighbours.ranks;
  const auto device_bytes = static_cast<double>(setup.layout.TotalBytes());
  const double wanted = ranks * (asked.has_host_ratio() ? asked.host_ratio() * device_bytes
                                                        : static_cast<double>(asked.host_bytes()));
  const double spare = static_cast<double>(HostMemoryBytes()) -
                       static_cast<double>(setup.checkpoint.host_table_bytes()) -
                       ranks * static_cast<double>(setup.rank_host_bytes);
  const auto bytes = static_cast<uint64_t>(std::clamp(kMostOfSpareMemory * spare, 0.0, wanted));
  if (bytes < static_cast<uint64_t>(wanted)) {
    spdlog::warn("the KV cache's host tier is lowered from {} to {}, for lack of memory",
                 PrintableBytes(static_cast<uint64_t>(wanted)), PrintableBytes(bytes));
  }
  return std::max<uint64_t>(bytes, 1);
}

absl::StatusOr<std::unique_ptr<PageLog>> OpenDisk(const control::Offloading& asked,
                                                  const std::string& identity, size_t page_bytes) {
  if (asked.folder().empty()) return nullptr;
  ASSIGN_OR_RETURN(const uint64_t usual_bytes, PrepareTierFolder(asked.folder()));
  return OpenDiskLog(asked.folder(), identity,
                     asked.disk_bytes() > 0 ? asked.disk_bytes() : usual_bytes, page_bytes);
}

}  // namespace

absl::StatusOr<std::unique_ptr<CacheTiers>> OpenTiers(const TierSetup& setup) {
  const std::string identity = IdentityOf(setup);
  const size_t page_bytes = UsualPageBytes(setup.layout);
  absl::StatusOr<std::unique_ptr<PageLog>> host = OpenHostLog(
      identity + setup.neighbours.cluster, PageLog::Shape::For(HostTierBytes(setup), page_bytes));
  RETURN_IF_ERROR(WithContext(host.status(), "--kv-offloading-size"));
  absl::StatusOr<std::unique_ptr<PageLog>> disk =
      OpenDisk(setup.settings.offloading(), identity, page_bytes);
  RETURN_IF_ERROR(WithContext(disk.status(), "--kv-offloading-dir"));

  const auto describe = [&](const PageLog& log) {
    return fmt::format("{} ({} tokens)", PrintableBytes(log.ring_bytes()),
                       log.ring_bytes() / std::max<size_t>(setup.layout.BytesPerToken(), 1));
  };
  spdlog::info("this machine's ranks share a KV cache of {} in host memory{}", describe(**host),
               *disk ? fmt::format(", and {} on disk", describe(**disk)) : "");
  return std::make_unique<CacheTiers>(identity, setup.layout.LeadingPool(), *std::move(host),
                                      *std::move(disk));
}

}  // namespace conclave::worker
