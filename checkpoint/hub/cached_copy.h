// Decides from the cache alone whether it holds all that a model needs.
#pragma once

#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/hub/cache.h"
#include "checkpoint/hub/hub.h"

namespace conclave::checkpoint {

struct CachedCopy {
  LocatedModel model;
  // Files that would be needed if the commit had them, which only the hub can tell.
  std::vector<std::string> unknown_files;
  // The commit has one. That is worth a download, but the copy counts as whole.
  bool lacks_chat_encoder = false;
};

// The error is kNotFound when a download could help, and its message then ends a sentence.
absl::StatusOr<CachedCopy> FindInCache(const HubCache& cache, const std::string& revision,
                                       Files wanted);

}  // namespace conclave::checkpoint
