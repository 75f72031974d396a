// Makes the schedule of FlashInfer's GQA on the device, for the reason that mla_planner.h gives.
#pragma once

#include <cuda_runtime_api.h>

#include "base/arithmetic.h"
#include "kernels/cuda/libraries/flashinfer_gqa.h"
#include "kernels/operands.h"

namespace conclave::kernels::cuda {

struct GqaPlanJob {
  SequenceBatch batch;
  int rows = 0;       // padding included
  int most_rows = 0;  // a sequence with more gets no piece
  int window = 0;
  int page_tokens = 0;
  int wave = 0;  // the pieces that the card runs at once
  GqaSchedule schedule;

  // Whole waves. However many sequences there are, some pieces are left to cut the long ones.
  constexpr int PiecesFor(int sequences) const { return RoundUp(sequences + sequences / 2, wave); }
  constexpr int most_partials() const { return schedule.most_pieces * most_rows; }
};

// Cuts every span into pieces of one length, the least for which PiecesFor are enough.
void PlanGqa(cudaStream_t stream, const GqaPlanJob& job);

}  // namespace conclave::kernels::cuda
