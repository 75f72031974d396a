// Decides which files of a folder or a repository hold the model's weights.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <unordered_set>

#include <absl/status/statusor.h>

#include "base/findings.h"

namespace conclave::checkpoint {

using FileNames = std::set<std::string, std::less<>>;
using TensorNames = std::unordered_set<std::string>;

struct WeightFiles {
  FileNames names;  // some may be absent
  // The tensors whose live copy each file holds. Empty when no index decides.
  std::map<std::string, TensorNames, std::less<>> tensors_by_file;
  std::string stale_index;  // an index that was passed over because its files are gone
};

// Whether a name from outside is a relative path that stays within its folder.
bool StaysInsideFolder(std::string_view name);

// The names at the top of `folder`.
absl::StatusOr<FileNames> ListFolder(const std::filesystem::path& folder);

// The file or index that the folder's config.json names, unchecked, or else an empty string.
std::string NamedWeights(const std::filesystem::path& folder);

// The index among `present` that ChooseWeightFiles will read, or else an empty string.
std::string ChooseIndex(const FileNames& present);

// Chooses among the names in `present`. Only config.json and the index have to be in `folder`
// already. It fails where servers disagree on what the files mean: for two models under
// transformers' own names, for an adapter beside the weights, or for named weights that are absent.
absl::StatusOr<WeightFiles> ChooseWeightFiles(const FileNames& present,
                                              const std::filesystem::path& folder);

// Whether the error is one of those, which only a change to the files can settle.
bool IsAmbiguity(const absl::Status& error);

// Warns of the files in `present` that were not chosen, and that may hold other weights.
void WarnOfSpareFiles(const FileNames& present, const FileNames& chosen, Findings& findings);

}  // namespace conclave::checkpoint
