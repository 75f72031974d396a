// Gives decode attention to FlashInfer: GQA, and the absorbed form of MLA. It can be part of a
// graph.
#pragma once

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/libraries/kept_schedules.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

class LibraryDecode {
 public:
  // The references must outlive it. `schedules` is as in KeptSchedules.
  LibraryDecode(Stream& stream, LibraryGates& gates, const AttentionMemory& memory,
                Scratch schedules)
      : stream_(stream), gates_(gates), memory_(memory), schedules_(schedules) {}

  // Attends for the sequences with at most kGqaTileQueries for each key head, and makes zeros of
  // all other rows. False, with nothing queued, if that is left to cuda::Attend.
  bool Attend(Rows queries, SequenceBatch batch, const PagedCache& cache,
              const AttentionParams& params, Rows out);

  // As cuda::AttendToLatents. False, with nothing queued, if that is left to do it.
  bool AttendToLatents(Rows queries, SequenceBatch batch, const LatentAttention& attention,
                       int row_limit, Rows out);

 private:
  Stream& stream_;
  LibraryGates& gates_;
  const AttentionMemory memory_;
  KeptSchedules schedules_;
};

}  // namespace conclave::kernels::cuda
