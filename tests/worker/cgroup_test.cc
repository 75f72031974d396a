// The layouts are those of cgroups(7) and proc_pid_mountinfo(5).

#include "worker/host/cgroup.h"

#include <absl/strings/str_replace.h>
#include <gtest/gtest.h>

#include "tests/temporary_folder.h"

namespace conclave::worker {
namespace {

// In `mounts`, @ stands for the folder that holds `files`.
CgroupLimits Read(const std::string& groups, const std::string& mounts,
                  std::initializer_list<std::pair<std::string, std::string>> files) {
  const TemporaryFolder folder;
  folder.Write("cgroup", groups);
  folder.Write("mountinfo", absl::StrReplaceAll(mounts, {{"@", folder.path().string()}}));
  for (const auto& [name, contents] : files) {
    std::filesystem::create_directories((folder.path() / name).parent_path());
    folder.Write(name, contents);
  }
  return ReadCgroupLimits(folder.path());
}

constexpr const char* kUnified = "30 24 0:26 / @/v\\0402 rw shared:4 - cgroup2 cgroup2 rw\n";

TEST(Cgroup, AJobsLimitsBindItsSteps) {
  const CgroupLimits limits = Read("0::/slurm/job:7/step\n", kUnified,
                                   {{"v 2/slurm/memory.max", "9000\n"},
                                    {"v 2/slurm/cpu.max", "800000 100000\n"},
                                    {"v 2/slurm/job:7/memory.max", "4096\n"},
                                    {"v 2/slurm/job:7/cpu.max", "max 100000\n"},
                                    {"v 2/slurm/job:7/step/memory.max", "max\n"},
                                    {"v 2/slurm/job:7/step/cpu.max", "175000 50000\n"},
                                    {"v 2/slurm/job:8/memory.max", "1\n"}});
  EXPECT_EQ(limits.memory_bytes, 4096);
  EXPECT_EQ(limits.cores, 3);
}

TEST(Cgroup, ANamespaceStartsAtTheOwnGroup) {
  const CgroupLimits limits =
      Read("0::/\n", kUnified, {{"v 2/memory.max", "512\n"}, {"v 2/cpu.max", "max 100000\n"}});
  EXPECT_EQ(limits.memory_bytes, 512);
  EXPECT_EQ(limits.cores, std::nullopt);
}

TEST(Cgroup, Version1HasAHierarchyForEachController) {
  const CgroupLimits limits =
      Read("5:cpuset:/other\n4:cpu,cpuacct:/unit/task\n3:memory:/docker/abc\n0::/\n",
           "31 24 0:27 / @/set rw - cgroup cgroup rw,cpuset\n"
           "32 24 0:28 / @/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
           "33 24 0:29 /docker/abc @/memory ro master:9 - cgroup cgroup rw,memory\n"
           "34 24 0:29 /docker/xyz @/stranger ro - cgroup cgroup rw,memory\n",
           {{"cpu/unit/cpu.cfs_quota_us", "200000\n"},
            {"cpu/unit/cpu.cfs_period_us", "100000\n"},
            {"cpu/unit/task/cpu.cfs_quota_us", "-1\n"},
            {"cpu/unit/task/cpu.cfs_period_us", "100000\n"},
            {"memory/memory.limit_in_bytes", "9223372036854771712\n"},
            {"memory/memory.stat", "cache 1\nhierarchical_memory_limit 8192\n"},
            {"stranger/memory.limit_in_bytes", "1\n"}});
  EXPECT_EQ(limits.memory_bytes, 8192);
  EXPECT_EQ(limits.cores, 2);
}

TEST(Cgroup, AGroupOutsideTheMountHasNoKnownLimit) {
  EXPECT_EQ(Read("0::/../other\n", kUnified, {{"v 2/memory.max", "1\n"}}).memory_bytes,
            std::nullopt);
  EXPECT_EQ(ReadCgroupLimits("/no/such/folder").cores, std::nullopt);
}

}  // namespace
}  // namespace conclave::worker
