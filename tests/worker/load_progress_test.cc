#include "worker/weights/load_progress.h"

#include <sstream>

#include <gtest/gtest.h>
#include <spdlog/sinks/ostream_sink.h>
#include <spdlog/spdlog.h>

namespace conclave::worker {
namespace {

// What is logged of 8 GiB that are loaded in equal parts, each in `seconds`.
std::string LogOfLoad(int parts, int seconds) {
  constexpr uint64_t kBytes = uint64_t{8} << 30;
  std::ostringstream log;
  const std::shared_ptr<spdlog::logger> usual = spdlog::default_logger();
  spdlog::set_default_logger(std::make_shared<spdlog::logger>(
      "test", std::make_shared<spdlog::sinks::ostream_sink_mt>(log)));
  spdlog::set_pattern("%v");
  LoadProgress::Clock::time_point now;
  LoadProgress progress("experts", kBytes, now);
  for (int part = 0; part < parts; ++part) {
    now += std::chrono::seconds(seconds);
    progress.Add(kBytes / parts, now);
  }
  progress.Finish(now);
  spdlog::set_default_logger(usual);
  return log.str();
}

TEST(LoadProgressTest, SaysNothingOfAShortLoad) { EXPECT_EQ(LogOfLoad(1, 1), ""); }

TEST(LoadProgressTest, GivesBytesShareAndRateNowAndThen) {
  EXPECT_EQ(LogOfLoad(4, 4),
            "the worker is loading experts: 2.00 GiB of 8.00 GiB (25%), at 512 MiB/s\n"
            "the worker is loading experts: 8.00 GiB of 8.00 GiB (100%), at 512 MiB/s\n"
            "the worker has loaded 8.00 GiB of experts in 16.0 s, at 512 MiB/s\n");
}

}  // namespace
}  // namespace conclave::worker
