// Steps of attention on random operands, which a library may take.
#pragma once

#include <vector>

#include "kernels/cuda/trial/trial_jobs.h"

namespace conclave::kernels::cuda {

// A step's sequences, and the context that earlier steps left. Their pages lie in reverse order.
// Its runs stand for the layers of one pass, and so share a schedule.
struct ChunkedStep {
  struct Part {
    int earlier;
    int rows;
  };

  ChunkedStep(self_check::Probe& probe, const std::vector<Part>& parts);

  int rows = 0;
  int earlier_rows = 0;
  int pages = 0;
  const int32_t* page_table = nullptr;
  SequenceBatch batch;
  SequenceBatch earlier_batch;
  std::vector<SequenceRows> chunks;
};

// It holds the step's own rows too.
PagedCache FilledGqaCache(self_check::Probe& probe, const ChunkedStep& step, int kv_heads,
                          int head_size, Encoding encoding);

TrialJob GqaJob(self_check::Probe& probe, const ChunkedStep& step, AttentionGeometry geometry,
                Encoding cache);

// Its heads have DeepSeek's sizes.
struct MlaShape {
  int heads = 0;
  int latent_size = 0;
  Encoding cache = Encoding::kBfloat16;
  Encoding weights = Encoding::kBfloat16;  // or FP8, in blocks
};
TrialJob MlaJob(self_check::Probe& probe, const ChunkedStep& step, MlaShape shape);

}  // namespace conclave::kernels::cuda
