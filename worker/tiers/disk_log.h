// The tier on disk: one file for each machine, FOLDER/pages-N, which only its owner can read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string_view>

#include <absl/status/statusor.h>

#include "worker/tiers/page_log.h"

namespace conclave::worker {

// The file never has more than `bytes`. `page_bytes` is as in PageLog::Shape::For.
//
// The processes of a machine that give the same arguments share a file. The first of them takes the
// first that nobody has open, and empties it unless it was last used with these arguments. So
// several machines can share a folder, and an upgrade leaves no file behind.
absl::StatusOr<std::unique_ptr<PageLog>> OpenDiskLog(const std::filesystem::path& folder,
                                                     std::string_view identity, uint64_t bytes,
                                                     size_t page_bytes);

// Makes the folder if there is none, and says how much of its file system a tier may take unasked.
absl::StatusOr<uint64_t> PrepareTierFolder(const std::filesystem::path& folder);

}  // namespace conclave::worker
