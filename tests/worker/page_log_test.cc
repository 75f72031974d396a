// The tiers' rings, in host memory and on disk.

#include <sys/stat.h>

#include <atomic>
#include <fstream>
#include <string>
#include <thread>
#include <vector>

#include <gtest/gtest.h>

#include "base/block_hash.h"
#include "tests/temporary_folder.h"
#include "worker/tiers/disk_log.h"
#include "worker/tiers/host_log.h"

namespace conclave::worker {
namespace {

constexpr size_t kLoggedPageBytes = 1000;
constexpr size_t kSealedBytes = kLoggedPageBytes + 32;
constexpr uint64_t kDiskBytes = 64 << 10;

PageLog::Name NameOfPage(int number) {
  const std::string label = std::to_string(number);
  return {IdOf(HashScope(label)), label};
}

std::vector<std::byte> ContentsOfPage(int number) {
  std::vector<std::byte> page(kLoggedPageBytes);
  for (size_t at = 0; at < page.size(); ++at)
    page[at] = static_cast<std::byte>(at * 7 + at / 3 * number + number);
  return page;
}

void WritePages(PageLog& log, int first, int end) {
  for (int number = first; number < end; ++number) {
    ASSERT_TRUE(log.Write(NameOfPage(number), ContentsOfPage(number)));
  }
}

// Whatever it reads must be right.
std::vector<int> ReadablePages(PageLog& log, int end) {
  std::vector<int> found;
  std::vector<std::byte> page(kLoggedPageBytes);
  for (int number = 0; number < end; ++number) {
    if (!log.Read(NameOfPage(number), page)) continue;
    EXPECT_EQ(page, ContentsOfPage(number)) << number;
    found.push_back(number);
  }
  return found;
}

std::unique_ptr<PageLog> HostLog(const TemporaryFolder& unique, uint64_t ring_bytes) {
  return OpenHostLog(unique.path().string(), PageLog::Shape::For(ring_bytes, kLoggedPageBytes))
      .value();
}

std::unique_ptr<PageLog> DiskLog(const TemporaryFolder& folder, std::string_view identity = "one") {
  return OpenDiskLog(folder.path(), identity, kDiskBytes, kLoggedPageBytes).value();
}

TEST(PageLogTest, TheOldestPagesAreOverwrittenUnlessTheyAreWrittenAgain) {
  const TemporaryFolder name;
  const auto log = HostLog(name, 4 * kSealedBytes + 500);
  WritePages(*log, 0, 4);
  EXPECT_EQ(ReadablePages(*log, 9), (std::vector{0, 1, 2, 3}));
  EXPECT_TRUE(log->IsFresh(NameOfPage(3).tag));
  EXPECT_FALSE(log->IsFresh(NameOfPage(1).tag));
  // This one straddles the ring's end.
  WritePages(*log, 1, 2);
  WritePages(*log, 4, 6);
  EXPECT_FALSE(log->Has(NameOfPage(2).tag));
  EXPECT_EQ(ReadablePages(*log, 9), (std::vector{1, 3, 4, 5}));
  EXPECT_FALSE(log->Write(NameOfPage(9), std::vector<std::byte>(5 * kSealedBytes)));
}

TEST(PageLogTest, AFullRingLosesNoPageToItsIndex) {
  constexpr int kPages = 5000;
  const TemporaryFolder name;
  const auto log = HostLog(name, kPages * kSealedBytes);
  WritePages(*log, 0, 3 * kPages);
  EXPECT_EQ(std::ssize(ReadablePages(*log, 3 * kPages)), kPages);
}

TEST(PageLogTest, AnotherPageWithTheSameTagIsAMiss) {
  const TemporaryFolder name;
  const auto log = HostLog(name, 1 << 20);
  WritePages(*log, 0, 1);
  std::vector<std::byte> page(kLoggedPageBytes);
  EXPECT_FALSE(log->Read({NameOfPage(0).tag, "another"}, page));
}

// Each has a mapping of its own, as the ranks of a machine do.
TEST(PageLogTest, WritersThatLapEachOtherAndAReaderNeverGiveAWrongPage) {
  constexpr int kPages = 40;
  const TemporaryFolder name;
  const auto reader = HostLog(name, 8 * kSealedBytes + 100);
  std::atomic<bool> done = false;
  const auto write = [&](int first) {
    const auto log = HostLog(name, 8 * kSealedBytes + 100);
    EXPECT_EQ(log->id(), reader->id());
    while (!done) WritePages(*log, first, first + kPages / 2);
  };
  std::thread one(write, 0);
  std::thread other(write, kPages / 2);
  for (size_t found = 0; found < 2000;) found += ReadablePages(*reader, kPages).size();
  done = true;
  one.join();
  other.join();
}

TEST(DiskLogTest, PagesOutlastARestartInABoundedPrivateFile) {
  const TemporaryFolder folder;
  WritePages(*DiskLog(folder), 0, 200);
  const std::vector<int> kept = ReadablePages(*DiskLog(folder), 200);
  ASSERT_GT(kept.size(), 45);
  EXPECT_EQ(kept.front() + std::ssize(kept), 200);
  // Writing goes on where it had stopped.
  WritePages(*DiskLog(folder), 200, 201);
  EXPECT_EQ(ReadablePages(*DiskLog(folder), 201).front(), kept.front() + 1);

  struct stat about = {};
  ASSERT_EQ(stat((folder.path() / "pages-0").c_str(), &about), 0);
  EXPECT_EQ(about.st_mode & 0777, 0600);
  EXPECT_LE(about.st_size, kDiskBytes);
}

TEST(DiskLogTest, AnotherIdentityTakesItsOwnFileOrEmptiesAnUnusedOne) {
  const TemporaryFolder folder;
  auto first = DiskLog(folder);
  WritePages(*first, 0, 3);
  EXPECT_EQ(ReadablePages(*DiskLog(folder), 3).size(), 3);
  EXPECT_TRUE(ReadablePages(*DiskLog(folder, "two"), 3).empty());
  EXPECT_EQ(ReadablePages(*first, 3).size(), 3);
  first.reset();
  EXPECT_TRUE(ReadablePages(*DiskLog(folder, "three"), 3).empty());
  EXPECT_TRUE(ReadablePages(*DiskLog(folder), 3).empty());
  EXPECT_FALSE(std::filesystem::exists(folder.path() / "pages-2"));
}

TEST(DiskLogTest, ADamagedByteCostsAtMostItsPageUnlessItIsInTheHeader) {
  constexpr int kPages = 6;
  const TemporaryFolder folder;
  const std::filesystem::path path = folder.path() / "pages-0";
  WritePages(*DiskLog(folder), 0, kPages);
  const std::string whole(std::istreambuf_iterator<char>(std::ifstream(path).rdbuf()), {});
  int losses = 0;
  for (size_t at = 0; at < whole.size(); at += 37) {
    std::string damaged = whole;
    damaged[at] ^= 0x40;
    folder.Write("pages-0", damaged);
    const auto log = DiskLog(folder);
    const auto found = std::ssize(ReadablePages(*log, kPages));
    ASSERT_TRUE(at < 100 || found >= kPages - 1) << at;
    int listed = 0;
    log->ForEach([&](PageLog::Entry /*entry*/) { ++listed; });
    ASSERT_EQ(listed, found) << at;
    losses += found < kPages ? 1 : 0;
  }
  EXPECT_GE(losses, kPages * kSealedBytes / 37);
  folder.Write("pages-0", whole.substr(0, whole.size() - 1));
  EXPECT_EQ(ReadablePages(*DiskLog(folder), kPages), (std::vector{0, 1, 2, 3, 4}));
}

TEST(DiskLogTest, RefusesALinkAndASizeThatHoldsNoPage) {
  const TemporaryFolder folder;
  EXPECT_FALSE(OpenDiskLog(folder.path(), "one", 5000, kLoggedPageBytes).ok());
  const std::filesystem::path precious = folder.Write("precious", "text");
  std::filesystem::create_symlink(precious, folder.path() / "pages-0");
  EXPECT_FALSE(OpenDiskLog(folder.path(), "one", kDiskBytes, kLoggedPageBytes).ok());
  std::filesystem::remove(folder.path() / "pages-0");
  std::filesystem::create_hard_link(precious, folder.path() / "pages-0");
  EXPECT_FALSE(OpenDiskLog(folder.path(), "one", kDiskBytes, kLoggedPageBytes).ok());
  EXPECT_EQ(std::filesystem::file_size(precious), 4);
}

}  // namespace
}  // namespace conclave::worker
