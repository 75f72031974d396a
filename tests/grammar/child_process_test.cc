// Has the main of this folder's tests, since they spawn their own program.
#include "grammar/child_process.h"

#include <fcntl.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <string>
#include <string_view>

#include <gtest/gtest.h>

#include "base/status.h"
#include "grammar/constraint.h"

namespace conclave::grammar {
namespace {

constexpr const char* kSubcommand = "do-as-told";
constexpr ChildLimits kLimits{std::chrono::seconds(1), 64 << 20};

std::string OpenDescriptors() {
  std::string open;
  for (int descriptor = 0; descriptor < 100; ++descriptor) {
    if (fcntl(descriptor, F_GETFD) >= 0) open += std::to_string(descriptor);
  }
  return open;
}

absl::StatusOr<std::string> DoAsTold(std::string_view order) {
  if (order == "fail") return NotFound("it");
  if (order == "crash") std::raise(SIGSEGV);
  if (order == "hoard") return std::string(1 << 30, 'x');
  if (order == "launcher") return std::to_string(getppid());
  if (order == "descriptors") return OpenDescriptors();
  if (order == "secret") return std::getenv("CONCLAVE_TEST_SECRET") == nullptr ? "unset" : "set";
  while (order == "spin" && getpid() > 0) {
  }
  return std::string(order);
}

class ChildLauncherTest : public testing::Test {
 protected:
  absl::StatusOr<std::string> Ask(std::string_view order) {
    return launcher_.Ask(order, TieredQueue::NeverYield);
  }

  ChildLauncher launcher_{kSubcommand, kLimits};
};

TEST_F(ChildLauncherTest, SurvivesWhateverTheChildDoes) {
  EXPECT_EQ(Ask("fail").status(), NotFound("it"));
  EXPECT_TRUE(absl::IsAborted(Ask("crash").status()));
  EXPECT_TRUE(absl::IsAborted(Ask("hoard").status()));
  EXPECT_TRUE(absl::IsDeadlineExceeded(Ask("spin").status()));
  const std::string large(1 << 20, 'x');
  EXPECT_TRUE(Ask(large).value() == large);
}

TEST_F(ChildLauncherTest, AChildHasNoneOfTheParentsFilesOrSecrets) {
  setenv("CONCLAVE_TEST_SECRET", "key", /*overwrite=*/1);
  const int inheritable = open("/dev/null", O_RDONLY);
  EXPECT_EQ(Ask("descriptors").value(), "012");
  EXPECT_EQ(Ask("secret").value(), "unset");
  close(inheritable);
}

TEST_F(ChildLauncherTest, YieldsByTheChildsProcessorTime) {
  const auto has_computed = [](std::chrono::nanoseconds spent) { return spent.count() > 0; };
  EXPECT_TRUE(absl::IsCancelled(launcher_.Ask("spin", has_computed).status()));
}

TEST_F(ChildLauncherTest, ALauncherServesManyAndIsReplacedWhenItDies) {
  const std::string first = Ask("launcher").value();
  EXPECT_EQ(Ask("launcher").value(), first);
  kill(std::stoi(first), SIGKILL);
  EXPECT_NE(Ask("launcher").value(), first);
}

}  // namespace
}  // namespace conclave::grammar

int main(int argc, char** argv) {
  conclave::grammar::ConvertConstraintsIfAsked(argc, argv);
  if (argc == 2 && std::string_view(argv[1]) == conclave::grammar::kSubcommand) {
    conclave::grammar::ChildLauncher::Serve(conclave::grammar::DoAsTold);
  }
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
