#include "worker/host/cgroup.h"

#include <algorithm>
#include <fstream>
#include <string>
#include <vector>

#include <absl/strings/match.h>
#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>

namespace conclave::worker {
namespace {

namespace fs = std::filesystem;

bool Lists(const std::string& commas, const std::string& word) {
  return absl::StrContains("," + commas + ",", "," + word + ",");
}

// Lines read ID:CONTROLLERS:PATH. That of version 2 has no controllers.
std::optional<fs::path> OwnGroup(const fs::path& process, const std::string& controller) {
  std::ifstream file(process / "cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() == 3 && Lists(fields[1], controller)) return fields[2];
  }
  return std::nullopt;
}

fs::path Unescaped(const std::string& field) {
  return absl::StrReplaceAll(field,
                             {{"\\040", " "}, {"\\011", "\t"}, {"\\012", "\n"}, {"\\134", "\\"}});
}

// The folders of the process's group and of its visible ancestors, in the version 1 hierarchy of
// `controller`, or in version 2's if that is empty.
std::vector<fs::path> GroupFolders(const fs::path& process, const std::string& controller) {
  const std::optional<fs::path> group = OwnGroup(process, controller);
  std::vector<fs::path> folders;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; group && std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT ... - TYPE SOURCE OPTIONS
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10) continue;
    const std::string& type = fields[fields.size() - 3];
    if (controller.empty() ? type != "cgroup2"
                           : type != "cgroup" || !Lists(fields.back(), controller)) {
      continue;
    }
    // A container's mount may start at its own group, and another's may not reach it at all.
    const fs::path below = group->lexically_relative(Unescaped(fields[3]));
    if (below.empty() || *below.begin() == "..") continue;
    folders.push_back(Unescaped(fields[4]));
    for (const fs::path& name : below) folders.push_back(folders.back() / name);
  }
  return folders;
}

// Nothing for "max" or -1, which mean no limit.
std::optional<uint64_t> ReadNumber(std::istream& file) {
  int64_t number = 0;
  return file >> number && number > 0 ? std::optional<uint64_t>(number) : std::nullopt;
}

// Version 1 sums up the ancestors here, even those that a container cannot see.
std::optional<uint64_t> ReadInheritedMemory(const fs::path& folder) {
  std::ifstream file(folder / "memory.stat");
  for (std::string word; file >> word;) {
    if (word == "hierarchical_memory_limit") return ReadNumber(file);
  }
  return std::nullopt;
}

// A quota is microseconds of processor time in each period.
std::optional<uint64_t> ReadCores(std::istream& quota_file, std::istream& period_file) {
  const std::optional<uint64_t> quota = ReadNumber(quota_file);
  const std::optional<uint64_t> period = ReadNumber(period_file);
  return quota && period ? std::optional(*quota / *period) : std::nullopt;
}

void Tighten(std::optional<uint64_t>& limit, std::optional<uint64_t> other) {
  if (other) limit = std::min(*other, limit.value_or(*other));
}

}  // namespace

CgroupLimits ReadCgroupLimits(const fs::path& process) {
  CgroupLimits limits;
  for (const fs::path& folder : GroupFolders(process, "")) {
    std::ifstream memory(folder / "memory.max");
    std::ifstream processor(folder / "cpu.max");
    Tighten(limits.memory_bytes, ReadNumber(memory));
    Tighten(limits.cores, ReadCores(processor, processor));
  }
  for (const fs::path& folder : GroupFolders(process, "memory")) {
    std::ifstream memory(folder / "memory.limit_in_bytes");
    Tighten(limits.memory_bytes, ReadNumber(memory));
    Tighten(limits.memory_bytes, ReadInheritedMemory(folder));
  }
  for (const fs::path& folder : GroupFolders(process, "cpu")) {
    std::ifstream quota(folder / "cpu.cfs_quota_us");
    std::ifstream period(folder / "cpu.cfs_period_us");
    Tighten(limits.cores, ReadCores(quota, period));
  }
  return limits;
}

}  // namespace conclave::worker
