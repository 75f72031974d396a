#include "cli/console/progress_bar.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <string>
#include <utility>

#include <fmt/core.h>

#include "base/printable.h"
#include "cli/console/logging.h"

namespace conclave::cli {

ProgressBar::ProgressBar() : on_terminal_(!LogsJson() && isatty(STDERR_FILENO) != 0) {}

ProgressBar::~ProgressBar() {
  if (on_terminal_ && shown_tenths_ >= 0) std::fputc('\n', stderr);
}

void ProgressBar::Show(std::string_view activity, uint64_t done, uint64_t total,
                       std::string_view whole) {
  if (total == 0) return;
  const int percent = static_cast<int>(std::min(done, total) * 100 / total);
  if (std::exchange(shown_tenths_, percent / 10) == percent / 10 && !on_terminal_) return;

  if (LogsJson()) return LogInformation(fmt::format("{} {}% of {}", activity, percent, whole));

  const std::string line =
      fmt::format("[{:<20}] {:3}% of {}", std::string(percent / 5, '#'), percent, whole);
  std::fputs(
      (on_terminal_ ? "\r" + line + "\x1b[K" : fmt::format("{} {}\n", activity, line)).c_str(),
      stderr);
}

void ProgressBar::ShowDownload(std::string_view file, uint64_t done_bytes, uint64_t total_bytes) {
  // With the name cut short, the line fits in 80 columns and so can be redrawn.
  Show("downloading", done_bytes, total_bytes,
       fmt::format("{}  {}", PrintableBytes(total_bytes), Printable(file, 34)));
}

}  // namespace conclave::cli
