// The limits that a container, a systemd unit or a Slurm job puts on this process.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace conclave::worker {

// The tightest of the process's own control group and those above it, in version 1 or 2.
struct CgroupLimits {
  std::optional<uint64_t> memory_bytes;
  std::optional<uint64_t> cores;  // rounded down
};

// `process` is a folder of /proc. What cannot be read sets no limit.
CgroupLimits ReadCgroupLimits(const std::filesystem::path& process = "/proc/self");

}  // namespace conclave::worker
