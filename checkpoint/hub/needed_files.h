// Which of a repository's files a model needs.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/files/weight_files.h"

namespace conclave::checkpoint {

// Its text tells DeepSeek V4's releases apart, and it is never run. A copy can do without it.
inline constexpr const char* kChatEncoder = "encoding/encoding_dsv4.py";

// The files that change what a model does, and that can be asked for by name where no list of the
// repository's files is to be had. Some matter only beside another that is `present`.
std::vector<std::string> WellKnownFiles(const FileNames& present);
// Those that would not be read beside the files that `snapshot` has.
FileNames SupersededFiles(const FileNames& present, const std::filesystem::path& snapshot);
// Those that explain why a repository has no tokenizer.json.
std::vector<std::string> OtherVocabularies();

// Everything that a model needs from `present` except its weights. Some may be absent. There may be
// one more once config.json is in `snapshot`.
std::vector<std::string> SmallFiles(const FileNames& present,
                                    const std::filesystem::path& snapshot);
// The small files must be in `snapshot` already. Some of the result may be absent.
absl::StatusOr<std::vector<std::string>> WeightFileNames(const FileNames& present,
                                                         const std::filesystem::path& snapshot);

// The warnings that `folder` would get if it had all the `listed` files, and does not get now.
std::vector<std::string> WarningsOfFilesLeft(FileNames listed,
                                             const std::vector<std::string>& weights,
                                             const std::filesystem::path& folder);

// Says what the repository is, or lacks, unless it has all of `names`. The error is
// kFailedPrecondition.
absl::Status CheckListed(const std::vector<std::string>& names, const FileNames& present);

}  // namespace conclave::checkpoint
