#include "worker/exchange/nccl_buffers.h"

#include <algorithm>

#include "base/status.h"
#include "conclave/control/control.pb.h"
#include "worker/exchange/nccl_environment.h"

namespace conclave::worker {

NcclExchangeOptions NcclOptionsOf(const control::EngineSettings& settings) {
  return {.sums_outputs = !settings.deterministic(),
          .max_padded_bytes = settings.max_padded_exchange_bytes(),
          .host = NcclHost()};
}

absl::Status CheckNcclGroupSize(int group_size) {
  if (group_size <= kernels::cuda::kMaxGroupSize) return absl::OkStatus();
  return InvalidArgument(
      "an expert-parallel group of GPUs may have {} ranks; lower --expert-parallel-size",
      kernels::cuda::kMaxGroupSize);
}

absl::StatusOr<NcclBuffers> TakeNcclBuffers(const ExchangeLimits& limits,
                                            const NcclExchangeOptions& options,
                                            kernels::Arena& memory) {
  const size_t ranks = limits.group_size;
  const size_t rows = limits.max_rows;
  const size_t assignments = rows * limits.per_row;
  const size_t returns = ranks * (options.sums_outputs ? rows : assignments) * limits.width;
  // With exact counts at most one row returns for each assignment. Without, the limit on what is
  // sent also bounds what a rank keeps for itself.
  const size_t returned = std::min<size_t>(
      returns, std::max(assignments * limits.width, 2 * options.max_padded_bytes / sizeof(float)));

  NcclBuffers out{.message_stride =
                      kernels::cuda::kMessageHeaderBytes +
                      rows * kernels::cuda::RecordBytes(limits.per_row, limits.width)};
  ASSIGN_OR_RETURN(out.plan.places, memory.Take<kernels::cuda::DispatchCounts>(ranks * rows));
  ASSIGN_OR_RETURN(out.plan.totals, memory.Take<kernels::cuda::DispatchCounts>(ranks));
  ASSIGN_OR_RETURN(out.outgoing, memory.Take<std::byte>(ranks * out.message_stride));
  ASSIGN_OR_RETURN(out.incoming, memory.Take<std::byte>(ranks * out.message_stride));
  ASSIGN_OR_RETURN(out.arrivals.rows.data, memory.Take<float>(ranks * rows * limits.width));
  ASSIGN_OR_RETURN(out.arrivals.experts, memory.Take<int32_t>(ranks * assignments));
  ASSIGN_OR_RETURN(out.arrivals.weights, memory.Take<float>(ranks * assignments));
  ASSIGN_OR_RETURN(out.arrivals.return_rows, memory.Take<int32_t>(ranks * rows));
  ASSIGN_OR_RETURN(out.returns, memory.Take<float>(returns));
  ASSIGN_OR_RETURN(out.returned, memory.Take<float>(returned));
  ASSIGN_OR_RETURN(out.returned_slots, memory.Take<int32_t>(assignments));
  ASSIGN_OR_RETURN(out.ones, memory.Take<float>(assignments));
  return out;
}

uint64_t NcclExchangeBytes(const ExchangeLimits& limits, const NcclExchangeOptions& options) {
  kernels::Arena counter = kernels::Arena::Counter();
  CONCLAVE_CHECK(TakeNcclBuffers(limits, options, counter).ok());
  return counter.bytes();
}

}  // namespace conclave::worker
