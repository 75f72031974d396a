// Gives the absorbed form of MLA to FlashInfer. It can be part of a graph.
#pragma once

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/libraries/flashinfer_mla.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

class LibraryDecode {
 public:
  // The references must outlive it.
  LibraryDecode(Stream& stream, LibraryGates& gates, const AttentionMemory& memory)
      : stream_(stream), gates_(gates), memory_(memory) {}

  // As cuda::AttendToLatents. False, with nothing queued, if that is left to do it.
  bool AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       int row_limit, Rows out);

 private:
  Stream& stream_;
  LibraryGates& gates_;
  const AttentionMemory memory_;
};

}  // namespace conclave::kernels::cuda
