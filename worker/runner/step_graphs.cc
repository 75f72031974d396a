#include "worker/runner/step_graphs.h"

#include <algorithm>
#include <bit>

#include "base/arithmetic.h"
#include "base/status.h"

namespace conclave::worker {
namespace {

// 1, 2, 4, 8, and then multiples of 16.
int PaddedSize(int rows) {
  return rows <= 16 ? static_cast<int>(std::bit_ceil<unsigned>(rows)) : RoundUp(rows, 16);
}

}  // namespace

int StepGraphs::BeginStep(std::span<const StepHeader> headers) {
  const auto most_rows =
      static_cast<int>(std::ranges::max(headers, {}, &StepHeader::token_count).token_count);
  padded_rows_ = std::min(PaddedSize(most_rows), max_step_tokens_);
  if (padded_rows_ <= backend_.traits().max_recorded_rows) {
    padded_headers_.assign(headers.begin(), headers.end());
    for (StepHeader& header : padded_headers_) header.token_count = padded_rows_;
    exchange_.BeginStep(padded_headers_);
    if (!exchange_.waits_for_device()) return padded_rows_;
  }
  exchange_.BeginStep(headers);
  return padded_rows_ = 0;
}

absl::Status StepGraphs::Queue(Pass pass, const std::function<absl::Status()>& queue_layers) {
  if (padded_rows_ == 0) return queue_layers();
  // The first run of a size may load kernels and set up connections, which cannot be recorded.
  const auto [entry, first_time] = replays_.try_emplace({pass, padded_rows_});
  if (first_time) return queue_layers();
  if (!entry->second) {
    ASSIGN_OR_RETURN(entry->second, backend_.Record(queue_layers));
  }
  entry->second();
  return absl::OkStatus();
}

bool StepGraphs::Replays(Pass pass) const {
  const auto entry = replays_.find({pass, padded_rows_});
  return entry != replays_.end() && entry->second != nullptr;
}

}  // namespace conclave::worker
