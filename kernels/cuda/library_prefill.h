// Gives a step's long chunks of prefill to FlashInfer, one sequence and one band of heads at a
// time. The own kernels take the other sequences: those with fewer rows than some number.
#pragma once

#include "kernels/cuda/attention/attention_memory.h"
#include "kernels/cuda/libraries/flashinfer_prefill.h"
#include "kernels/cuda/libraries/library.h"
#include "kernels/cuda/multiplier.h"
#include "kernels/cuda/runtime/stream.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels::cuda {

class LibraryPrefill {
 public:
  // The references must outlive it.
  LibraryPrefill(Stream& stream, Multiplier& multiplier, LibraryGates& gates,
                 const AttentionMemory& memory)
      : stream_(stream), multiplier_(multiplier), gates_(gates), memory_(memory) {}

  // Attends for the sequences that it takes, and returns the fewest rows that those have, or
  // kNoRowLimit.
  int Attend(Rows queries, const PagedCache& cache, const AttentionParams& params, Rows out);

  // The fewest rows of a sequence that Expand is to be given.
  int FewestRowsToExpand(const MlaAttention& mla) const;
  // MLA in the expanded form, whose arithmetic is 3.4 times less at DeepSeek-V3's shapes. The
  // queries must have been rotated, and the latents stored. It overwrites `mla.working`.
  void Expand(const MlaAttention& mla, const SequenceRows& chunk, Rows out);

 private:
  void Prefill(const DensePrefill& prefill);

  Stream& stream_;
  Multiplier& multiplier_;
  LibraryGates& gates_;
  const AttentionMemory memory_;
};

}  // namespace conclave::kernels::cuda
