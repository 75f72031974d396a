#pragma once

#include <cstdint>
#include <string_view>

namespace conclave::cli {

// Progress on standard error. On a terminal it redraws one line; in a log it writes a
// line for each tenth.
class ProgressBar {
 public:
  ProgressBar();
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  // Such as "[####    ]  50% of `whole`", which in a log follows the activity.
  void Show(std::string_view activity, uint64_t done, uint64_t total, std::string_view whole);
  void ShowDownload(std::string_view file, uint64_t done_bytes, uint64_t total_bytes);

 private:
  const bool on_terminal_;
  int shown_tenths_ = -1;
};

}  // namespace conclave::cli
