// One repository's part of huggingface_hub's cache:
//
//   models--OWNER--NAME/blobs/HASH               a file's contents
//   models--OWNER--NAME/snapshots/COMMIT/FILE    a relative link to its blob
//   models--OWNER--NAME/refs/REVISION            the commit that a branch or tag last meant
//   models--OWNER--NAME/trees/COMMIT.json        the commit's files, if huggingface_hub listed them
//   models--OWNER--NAME/.no_exist/COMMIT/FILE    an empty mark for a file that the commit lacks
//   .locks/models--OWNER--NAME/HASH.lock         held by whoever is writing the blob
//
// Our own listings have the same form, and are models--OWNER--NAME/conclave/COMMIT.json. With one
// in trees/, huggingface_hub would refuse, when offline, a snapshot that lacks only the README.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>

namespace conclave::checkpoint {

using FileSizes = std::map<std::string, uint64_t, std::less<>>;

// Nothing unless it is a regular file, or a link to one.
std::optional<uint64_t> SizeOf(const std::filesystem::path& path);

// Every name given to it must have been checked to stay inside its folder.
class HubCache {
 public:
  HubCache(const std::filesystem::path& root, std::string repository);

  std::filesystem::path Snapshot(const std::string& commit) const;
  std::filesystem::path Blob(const std::string& hash) const;
  std::filesystem::path Lock(const std::string& hash) const;

  std::optional<std::string> FindCommit(const std::string& revision) const;
  // Empty if there is none.
  FileSizes FindListing(const std::string& commit) const;
  bool IsMarkedAbsent(const std::string& commit, const std::string& file) const;

  absl::Status CreateFolders() const;
  absl::Status RecordCommit(const std::string& revision, const std::string& commit) const;
  absl::Status RecordListing(const std::string& commit, const FileSizes& files) const;
  absl::Status MarkAbsent(const std::string& commit, const std::string& file) const;
  // Makes a finished blob appear in a snapshot.
  absl::Status Link(const std::string& hash, const std::string& commit,
                    const std::string& file) const;

 private:
  // Files are made under such a name and then renamed, so that no process meets half of one.
  std::filesystem::path NewDraft() const;
  absl::Status Write(const std::filesystem::path& path, std::string_view contents) const;

  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

}  // namespace conclave::checkpoint
