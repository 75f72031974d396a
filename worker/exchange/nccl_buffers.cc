#include "worker/exchange/nccl_buffers.h"

#include <algorithm>

#include "base/status.h"
#include "conclave/control/control.pb.h"
#include "kernels/cuda/exchange/nccl_group.h"
#include "worker/exchange/nccl_environment.h"

namespace conclave::worker {

NcclExchangeOptions NcclOptionsOf(const control::EngineSettings& settings) {
  return {.deterministic = settings.deterministic(),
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
  const size_t per_row = limits.per_row;
  const size_t row_bytes = limits.width * BytesPerValue(kGpuActivationType);
  // One of FP8 is smaller.
  const size_t record_bytes = kernels::cuda::RecordFormat{limits.per_row, limits.width}.bytes();
  const size_t visits = options.deterministic ? per_row : std::min(ranks, per_row);

  NcclBuffers out;
  ASSIGN_OR_RETURN(out.plan.records, memory.Take<int32_t>(rows * per_row));
  ASSIGN_OR_RETURN(out.plan.slots, memory.Take<int32_t>(rows * per_row));
  ASSIGN_OR_RETURN(out.plan.totals, memory.Take<kernels::cuda::DispatchCounts>(ranks));
  ASSIGN_OR_RETURN(out.outgoing, memory.Take<std::byte>(rows * visits * record_bytes));
  ASSIGN_OR_RETURN(out.incoming, memory.Take<std::byte>(ranks * rows * record_bytes));
  ASSIGN_OR_RETURN(out.arrived, memory.Take<std::byte>(ranks * rows * row_bytes));
  out.returns = out.arrived;
  if (options.deterministic) {
    ASSIGN_OR_RETURN(out.returns, memory.Take<std::byte>(ranks * rows * per_row * row_bytes));
  }
  ASSIGN_OR_RETURN(
      out.source_rows,
      memory.Take<int32_t>(RowsInASlice(limits.group_size, limits.max_rows) * per_row));
  ASSIGN_OR_RETURN(out.slots, memory.Take<int32_t>(ranks * rows * per_row));
  ASSIGN_OR_RETURN(out.ordinals, memory.Take<int32_t>(ranks * rows * per_row));
  ASSIGN_OR_RETURN(out.indices, memory.Take<int32_t>(rows * per_row));
  ASSIGN_OR_RETURN(out.ones, memory.Take<float>(rows * per_row));
  return out;
}

uint64_t NcclExchangeBytes(const ExchangeLimits& limits, const NcclExchangeOptions& options) {
  kernels::Arena counter = kernels::Arena::Counter();
  CONCLAVE_CHECK(TakeNcclBuffers(limits, options, counter).ok());
  return counter.bytes();
}

}  // namespace conclave::worker
