// Stand-ins for a repository's weight files: sparse files of the true size, with only the headers.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "checkpoint/hub/repository.h"

namespace conclave::checkpoint {

// Creates a stand-in under `folder` for each of `names`, which must all be in `files`, by several
// range requests at once. A damaged header is copied as it is, for its reader to diagnose.
absl::Status CopyHeaders(const Repository& repository, const std::string& commit,
                         const RemoteFiles& files, const std::vector<std::string>& names,
                         const std::filesystem::path& folder);

}  // namespace conclave::checkpoint
