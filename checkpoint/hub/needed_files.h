// Which of a repository's files a model needs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/weight_files.h"

namespace conclave {

// The files that change what a model does, and that can be asked for by name where no list of the
// repository's files is to be had. Some matter only beside another that is `present`.
std::vector<std::string> WellKnownFiles(const FileNames& present);
// Those that explain why a repository has no tokenizer.json.
std::vector<std::string> OtherVocabularies();

// The weight file or index that the config.json in `snapshot` names, or else an empty string.
std::string NamedWeights(const std::filesystem::path& snapshot);
// Everything that a model needs from `present` except its weights. Some may be absent. There may be
// one more once config.json is in `snapshot`.
std::vector<std::string> SmallFiles(const FileNames& present,
                                    const std::filesystem::path& snapshot);
// The small files must be in `snapshot` already. Some of the result may be absent.
absl::StatusOr<std::vector<std::string>> WeightFileNames(const FileNames& present,
                                                         const std::filesystem::path& snapshot);

// Says what the repository is, or lacks, unless it has all of `names`. The error is
// kFailedPrecondition.
absl::Status CheckListed(const std::vector<std::string>& names, const FileNames& present);

}  // namespace conclave
