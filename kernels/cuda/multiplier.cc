#include "kernels/cuda/multiplier.h"

#include "base/status.h"

namespace conclave::kernels::cuda {

absl::StatusOr<std::unique_ptr<Multiplier>> Multiplier::Create(Stream& stream, Allocator& allocator,
                                                               const cudaDeviceProp& card,
                                                               Scratch scratch,
                                                               LibraryGates& gates) {
  const size_t ticket_bytes = sizeof(unsigned) * card.multiProcessorCount;
  ASSIGN_OR_RETURN(std::byte * tickets, allocator.Allocate(ticket_bytes));
  RETURN_IF_ERROR(
      ToStatus(cudaMemsetAsync(tickets, 0, ticket_bytes, stream.get()), "cannot clear GPU memory"));
  std::unique_ptr<Multiplier> multiplier(new Multiplier(
      stream, gates, {card.multiProcessorCount, scratch, reinterpret_cast<unsigned*>(tickets)}));
  RETURN_IF_ERROR(multiplier->libraries_.Load(allocator));
  return multiplier;
}

void Multiplier::Multiply(const char* operation, const MultiplyJob& job) {
  CONCLAVE_CHECK(!job.epilogue.is_set() || (job.is_streamed() && !job.grouped()));
  stream_.Queue(operation, [&] {
    const absl::StatusOr<bool> queued = libraries_.Multiply(job);
    stream_.Fail(queued.status(), operation);
    if (queued.value_or(true)) return;
    if (job.is_streamed()) {
      MultiplyStreamed(stream_.get(), resources_.multiprocessors, job);
    } else {
      MultiplyTiled(stream_.get(), resources_, job);
    }
  });
}

void Multiplier::MultiplyHeads(Runs from, RunCounts counts, const Matrix* table, int outputs,
                               Runs to) {
  if (counts.inner == 0) return;
  Multiply("MultiplyHeads", {.in = {from.data, counts.outer, counts.width, from.type},
                             .rows = counts.outer,
                             .projections = {{.out = {to.data, counts.outer, outputs, to.type}}},
                             .table = table,
                             .parts = counts.inner,
                             .in_strides = {from.outer, from.inner},
                             .out_strides = {to.outer, to.inner}});
}

}  // namespace conclave::kernels::cuda
