#include "checkpoint/hub/cached_copy.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <system_error>

#include "base/printable.h"
#include "base/status.h"
#include "checkpoint/hub/needed_files.h"

namespace conclave::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::Status CheckCached(const std::vector<std::string>& names, const fs::path& snapshot,
                         const FileSizes& listed) {
  for (const std::string& name : names) {
    const std::optional<uint64_t> bytes = SizeOf(snapshot / name);
    if (!bytes) return NotFound("its cached copy lacks {}", Printable(name));
    if (const auto entry = listed.find(name); entry != listed.end() && entry->second != *bytes) {
      return NotFound("its cached {} has {} bytes, not {}", Printable(name), *bytes, entry->second);
    }
  }
  return absl::OkStatus();
}

// Without a listing, the commit is known to have what the snapshot has, and to lack what is marked.
std::vector<std::string> AddUnlisted(const HubCache& cache, const std::string& commit,
                                     FileNames& present) {
  std::vector<std::string> unknown;
  for (const std::string& name : WellKnownFiles(present)) {
    if (std::error_code error;
        fs::exists(fs::symlink_status(cache.Snapshot(commit) / name, error))) {
      present.insert(name);
    } else if (!cache.IsMarkedAbsent(commit, name)) {
      unknown.push_back(name);
    }
  }
  const FileNames superseded = SupersededFiles(present, cache.Snapshot(commit));
  std::erase_if(unknown, [&](const std::string& name) { return superseded.contains(name); });
  return unknown;
}

}  // namespace

absl::StatusOr<CachedCopy> FindInCache(const HubCache& cache, const std::string& revision,
                                       Files wanted) {
  const std::optional<std::string> commit = cache.FindCommit(revision);
  const fs::path snapshot = cache.Snapshot(commit.value_or(""));
  absl::StatusOr<FileNames> present = ListFolder(snapshot);
  if (!commit || !present.ok()) return NotFound("the cache has no copy of it");

  CachedCopy copy = {.model = {.folder = snapshot, .commit = *commit}};
  const FileSizes listed = cache.FindListing(*commit);
  if (listed.empty()) {
    copy.unknown_files = AddUnlisted(cache, *commit, *present);
  } else {
    present->clear();
    for (const auto& [name, bytes] : listed) present->insert(name);
    RETURN_IF_ERROR(CheckListed(SmallFiles(*present, snapshot), *present));
  }

  if (present->contains(kChatEncoder) && !CheckCached({kChatEncoder}, snapshot, listed).ok()) {
    present->erase(kChatEncoder);
    copy.lacks_chat_encoder = true;
    copy.model.warnings.push_back(fmt::format(
        "the cached copy lacks {}, so config.json decides which release's chat encoding is used",
        kChatEncoder));
  }
  RETURN_IF_ERROR(CheckCached(SmallFiles(*present, snapshot), snapshot, listed));
  if (wanted == Files::kAllButWeights) return copy;
  const absl::StatusOr<std::vector<std::string>> weights = WeightFileNames(*present, snapshot);
  if (!weights.ok()) {
    const bool may_be_partial = listed.empty() && !IsAmbiguity(weights.status());
    return may_be_partial ? NotFound("its cached copy lacks the weights") : weights.status();
  }
  RETURN_IF_ERROR(CheckCached(*weights, snapshot, listed));
  std::ranges::move(WarningsOfFilesLeft(*present, *weights, snapshot),
                    std::back_inserter(copy.model.warnings));
  return copy;
}

}  // namespace conclave::checkpoint
