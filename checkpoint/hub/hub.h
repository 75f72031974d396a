// Turns the MODEL argument into a local folder, downloading from Hugging Face when it must.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace conclave::checkpoint {

struct LocatedModel {
  std::filesystem::path folder;  // absolute
  std::string commit;            // empty when MODEL was a folder
  // Set when the weight files hold only their headers. The folder is then a temporary one, which
  // is removed with the last copy of this.
  std::shared_ptr<const void> headers_only;
  // What the folder cannot show, since it is about files of the repository that are not there.
  std::vector<std::string> warnings;
};

struct DownloadProgress {
  std::string_view file;
  uint64_t done_bytes = 0;  // over all files that were missing
  // Grows once, when the index has said which weights are needed. 0 while a query waits.
  uint64_t total_bytes = 0;
};

// Called on the downloading thread, several times a second. Returning false cancels the download,
// which a later call resumes.
using ProgressCallback = std::function<bool(const DownloadProgress&)>;

enum class Files : uint8_t {
  kAll,
  kAllButWeights,
  kAllButTensorData,  // of weight files that the cache lacks, only the headers
};

// `model` is an existing folder, or else a repository such as "owner/name"; `revision` is a branch,
// tag or commit, and empty means main. Shares huggingface_hub's cache and its environment
// variables. Several processes may ask for one model at once. `on_progress` may be null. The error
// is kAborted when only the fetching of headers failed, so that a download may yet succeed.
// No weights are fetched for a config that, with `config_overrides`, cannot be served.
absl::StatusOr<LocatedModel> LocateModel(const std::string& model, const std::string& revision,
                                         const ProgressCallback& on_progress,
                                         Files wanted = Files::kAll,
                                         std::string_view config_overrides = {});

}  // namespace conclave::checkpoint
