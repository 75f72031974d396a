// Turns residual rows into sampled tokens and log-probabilities.
#pragma once

#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <absl/status/statusor.h>

#include "kernels/arena.h"
#include "kernels/device.h"
#include "model/model_description.h"
#include "worker/plan/step_plan.h"
#include "worker/runner/layer_stack.h"

namespace conclave::worker {

// A row of logits is as long as the vocabulary, so they are made and used a few rows at a time.
class OutputHead {
 public:
  // `model` and `device` must outlive the head.
  static absl::StatusOr<OutputHead> Allocate(const model::ModelDescription& model,
                                             kernels::Device& device, kernels::Arena arena);

  // What Allocate takes.
  static size_t Bytes(const model::ModelDescription& model);

  static constexpr int kNoBlocks = -1;

  // What the head reads after a pass, and where it leaves the tokens.
  struct Source {
    Pass pass = Pass::kModel;
    const LayerStack& layers;
    Rows residual;
    Encoding activation_type = Encoding::kFloat32;
    kernels::PassInputs inputs;
    const int32_t* assumed = nullptr;  // see SamplingOperations::Sample
    int32_t* drawn = nullptr;
    // For DSpark: which row of each block is drawn from. The logits of all are made with the first.
    int block_row = kNoBlocks;
  };

  // Makes the inputs' draws. It involves no host memory, and so can be recorded.
  void Draw(const Source& source);
  // These two fill `scores` as the device's downloads arrive.
  void DrawAndScore(const Source& source, int top, std::vector<kernels::TokenScore>& scores);
  void ScorePrompt(const Source& source, const Scoring& scoring,
                   std::vector<kernels::TokenScore>& scores);

 private:
  struct Buffers {
    int32_t* row_indices = nullptr;
    float* gathered = nullptr;
    float* normed = nullptr;
    float* logits = nullptr;
    float* markov_rows = nullptr;
    int32_t* targets = nullptr;
    kernels::TokenScore* scores = nullptr;
  };

  static absl::StatusOr<Buffers> TakeBuffers(const model::ModelDescription& model,
                                             kernels::Arena& memory);

  OutputHead(const model::ModelDescription& model, kernels::Device& device, kernels::Arena arena)
      : model_(model), device_(device), memory_(std::move(arena)) {}

  // Makes the slice of draws from `first` on, and returns their logits.
  Rows DrawSlice(const Source& source, int first);
  Rows ComputeLogits(const Source& source, const int32_t* rows, int count);
  // Of so many rows of `gathered`.
  Rows ProjectGathered(const Source& source, int count);
  Rows BlockLogits(const Source& source);
  // The logits are those of the rows from `first` on.
  void Score(Rows logits, const int32_t* tokens, int top, size_t first,
             std::vector<kernels::TokenScore>& scores);

  const model::ModelDescription& model_;
  kernels::Device& device_;
  kernels::Arena memory_;
  Buffers buffers_;
};

}  // namespace conclave::worker
