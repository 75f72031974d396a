#include "checkpoint/hub/listing.h"

#include <optional>

#include "base/status.h"
#include "checkpoint/hub/needed_files.h"

namespace conclave::checkpoint {
namespace {

// Whether the endpoint turned a query down without the reason that the hub itself would give.
bool MayLackApi(const absl::Status& error, const Repository& repository) {
  return !repository.gave_reason() &&
         (absl::IsNotFound(error) || absl::IsPermissionDenied(error) ||
          absl::IsUnauthenticated(error) || absl::IsUnimplemented(error));
}

}  // namespace

absl::StatusOr<Listing> Listing::Fetch(Repository& repository, const std::string& revision) {
  Listing listing(repository);
  const absl::Status listed = listing.AskForList(revision);
  if (listed.ok()) return listing;
  if (!MayLackApi(listed, repository)) return listed;
  const absl::Status asked = listing.AskByName(revision);
  if (asked.ok()) return listing;
  return absl::IsUnauthenticated(listed) || MayLackApi(asked, repository) ? listed : asked;
}

FileNames Listing::names() const {
  FileNames names;
  for (const auto& [name, file] : files_) names.insert(name);
  return names;
}

absl::Status Listing::LookUpWeights(const std::filesystem::path& snapshot) {
  if (is_whole_) return absl::OkStatus();
  if (const std::string named = NamedWeights(snapshot); StaysInsideFolder(named)) {
    RETURN_IF_ERROR(LookUp({named}));
  }
  // An index that cannot be read is reported when the weights are chosen.
  const auto shards = WeightFileNames({ChooseIndex(names())}, snapshot);
  return shards.ok() ? LookUp(*shards) : absl::OkStatus();
}

absl::Status Listing::RecordIn(const HubCache& cache) const {
  for (const std::string& name : absent_) RETURN_IF_ERROR(cache.MarkAbsent(commit_, name));
  if (!is_whole_) return absl::OkStatus();
  FileSizes sizes;
  for (const auto& [name, file] : files_) sizes[name] = file.bytes;
  return cache.RecordListing(commit_, sizes);
}

absl::Status Listing::AskForList(const std::string& revision) {
  ASSIGN_OR_RETURN(commit_, repository_->ResolveCommit(revision));
  ASSIGN_OR_RETURN(files_, repository_->ListFiles(commit_));
  is_whole_ = true;
  return absl::OkStatus();
}

absl::Status Listing::AskByName(const std::string& revision) {
  ASSIGN_OR_RETURN(commit_, repository_->CommitOfFile(revision, "config.json"));
  RETURN_IF_ERROR(LookUp(WellKnownFiles({})));
  RETURN_IF_ERROR(LookUp(WellKnownFiles(names())));
  RETURN_IF_ERROR(LookUp({kChatEncoder}));
  return files_.contains("tokenizer.json") ? absl::OkStatus() : LookUp(OtherVocabularies());
}

absl::Status Listing::LookUp(const std::vector<std::string>& names) {
  for (const std::string& name : names) {
    if (!asked_.insert(name).second) continue;
    ASSIGN_OR_RETURN(const std::optional<RemoteFile> file, repository_->FindFile(commit_, name));
    if (file) {
      files_[name] = *file;
    } else if (repository_->gave_reason()) {
      absent_.insert(name);
    }
  }
  return absl::OkStatus();
}

}  // namespace conclave::checkpoint
