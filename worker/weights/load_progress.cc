#include "worker/weights/load_progress.h"

#include <algorithm>

#include <spdlog/spdlog.h>

#include "base/log_context.h"
#include "base/printable.h"

namespace conclave::worker {
namespace {

using Seconds = std::chrono::duration<double>;

std::string NameOfThisWorker() {
  const std::optional<int> rank = CurrentLogContext().rank;
  return rank ? fmt::format("rank {}", *rank) : "the worker";
}

}  // namespace

LoadProgress::LoadProgress(std::string_view what, uint64_t total_bytes, Clock::time_point start)
    : loader_(NameOfThisWorker()),
      what_(what),
      total_bytes_(total_bytes),
      start_(start),
      next_line_(start + kFirstLineAfter) {}

void LoadProgress::Add(uint64_t bytes, Clock::time_point now) {
  bytes_ = std::min(bytes_ + bytes, total_bytes_);
  if (now < next_line_ || total_bytes_ == 0) return;
  next_line_ = now + kLinePeriod;
  shown_ = true;
  spdlog::info("{} is loading {}: {} of {} ({}%), at {}", loader_, what_, PrintableBytes(bytes_),
               PrintableBytes(total_bytes_), 100 * bytes_ / total_bytes_, Rate(now));
}

void LoadProgress::Finish(Clock::time_point now) const {
  if (!shown_) return;
  spdlog::info("{} has loaded {} of {} in {:.1f} s, at {}", loader_, PrintableBytes(bytes_), what_,
               Seconds(now - start_).count(), Rate(now));
}

std::string LoadProgress::Rate(Clock::time_point now) const {
  const double rate = static_cast<double>(bytes_) / Seconds(now - start_).count();
  return PrintableBytes(static_cast<uint64_t>(rate)) + "/s";
}

}  // namespace conclave::worker
