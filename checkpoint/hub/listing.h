// The files of one commit. The hub lists them all at once; a mirror that serves only the files
// themselves is asked about each name that matters.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/files/weight_files.h"
#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/repository.h"

namespace conclave::checkpoint {

class Listing {
 public:
  // `repository` must outlive the listing.
  static absl::StatusOr<Listing> Fetch(Repository& repository, const std::string& revision);

  const std::string& commit() const { return commit_; }
  const RemoteFiles& files() const { return files_; }
  FileNames names() const;

  // Adds the files that the config and the index in `snapshot` name, if they are not known yet.
  absl::Status LookUpWeights(const std::filesystem::path& snapshot);
  // Lets a later start tell, without the hub, whether the snapshot is whole.
  absl::Status RecordIn(const HubCache& cache) const;

 private:
  explicit Listing(Repository& repository) : repository_(&repository) {}

  absl::Status AskForList(const std::string& revision);
  absl::Status AskByName(const std::string& revision);
  absl::Status LookUp(const std::vector<std::string>& names);

  Repository* repository_;
  std::string commit_;
  RemoteFiles files_;
  bool is_whole_ = false;
  FileNames asked_;
  // Those that the commit lacks, by the hub's own word. A mirror may merely have no copy.
  FileNames absent_;
};

}  // namespace conclave::checkpoint
