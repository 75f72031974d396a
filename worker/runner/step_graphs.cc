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
  return padded_rows_ == 0 ? queue_layers()
                           : Replay(layers_, {static_cast<int>(pass), padded_rows_}, queue_layers);
}

int StepGraphs::PadDraws(int draws) const {
  const int padded = std::min(PaddedSize(draws), max_step_tokens_);
  return draws > 0 && padded <= backend_.traits().max_recorded_rows ? padded : 0;
}

absl::Status StepGraphs::QueueHead(int kind, int padded_draws,
                                   const std::function<void()>& queue_head) {
  return Replay(heads_, {kind, padded_draws}, [queue_head] {
    queue_head();
    return absl::OkStatus();
  });
}

absl::Status StepGraphs::Replay(Replays& replays, Replays::key_type key,
                                const std::function<absl::Status()>& queue_work) {
  // The first run of a size may load kernels and set up connections, which cannot be recorded.
  const auto [entry, first_time] = replays.try_emplace(key);
  if (first_time) return queue_work();
  if (!entry->second) {
    // Making a graph may wait for the device, and meanwhile nothing would release the device from a
    // dead peer.
    RETURN_IF_ERROR(backend_.device().Synchronize());
    ASSIGN_OR_RETURN(entry->second, backend_.Record(queue_work));
  }
  entry->second();
  return absl::OkStatus();
}

}  // namespace conclave::worker
