// The tensors of a model folder, whichever files they are in.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <absl/status/status.h>

#include "base/findings.h"
#include "checkpoint/files/open_file.h"
#include "checkpoint/files/safetensors.h"
#include "checkpoint/files/weight_files.h"

namespace conclave::checkpoint {

// Part of a tensor: `runs` equally long runs of bytes that start `stride` apart.
struct Region {
  uint64_t offset = 0;
  uint64_t runs = 1;
  uint64_t stride = 0;
};

// A file is open only during a read, so any number of shards fits in the descriptor limit.
class TensorStore {
 public:
  // Reads the headers. What cannot be read is left out and reported as a fault.
  TensorStore(std::filesystem::path folder, Findings& findings);

  const TensorsByName& tensors() const { return tensors_; }

  // Fills `out`, whose size sets the length of the runs. Safe to call from several threads.
  absl::Status Read(const Tensor& tensor, Region region, std::span<std::byte> out) const;
  absl::StatusOr<MappedBytes> Map(const Tensor& tensor) const;
  const std::filesystem::path& folder() const { return folder_; }
  uint64_t bytes_read() const { return bytes_read_; }

 private:
  struct File {
    std::string name;
    FileVersion version;
  };

  struct Tally {
    uint64_t header_bytes = 0;  // damaged headers included
    size_t listed_tensors = 0;
    std::vector<TensorsByName::node_type> unlisted;  // where the index does not put them
  };

  absl::StatusOr<OpenFile> FileOf(const Tensor& tensor) const;
  absl::Status AddFiles(Findings& findings);
  // `live` is null when no index decides.
  absl::Status AddFile(const std::string& name, const TensorNames* live, Tally& tally,
                       Findings& findings);
  void SettleUnlisted(Tally& tally, Findings& findings);
  // Returns the place after the tensor, which is the next one's best `hint`.
  TensorsByName::iterator Insert(TensorsByName::node_type tensor, TensorsByName::iterator hint,
                                 Findings& findings);

  std::filesystem::path folder_;
  std::vector<File> files_;
  TensorsByName tensors_;
  mutable std::atomic<uint64_t> bytes_read_ = 0;
};

}  // namespace conclave::checkpoint
