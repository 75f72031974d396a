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

  // Queues the work. `result` is valid once the device has been synchronised.
  void Run(const StepPlan& plan, const LayerStack& layers, Rows residual, StepResult& result);

 private:
  struct Buffers {
    int32_t* row_indices = nullptr;
    float* gathered = nullptr;
    float* normed = nullptr;
    float* logits = nullptr;
    kernels::SamplingRow* sampling = nullptr;
    kernels::LogitEdit* edits = nullptr;
    uint32_t* masks = nullptr;
    int32_t* tokens = nullptr;
    kernels::TokenScore* scores = nullptr;
  };

  static absl::StatusOr<Buffers> TakeBuffers(const model::ModelDescription& model,
                                             kernels::Arena& memory);

  OutputHead(const model::ModelDescription& model, kernels::Device& device, kernels::Arena arena)
      : model_(model), device_(device), memory_(std::move(arena)) {}

  void SampleRows(const StepPlan& plan, const LayerStack& layers, Rows residual,
                  StepResult& result);
  // Leaves the slice of draws from `first` on in the buffers, with their edits and masks.
  void UploadDraws(const StepPlan& plan, size_t first);
  void ScorePromptRows(const StepPlan& plan, const LayerStack& layers, Rows residual,
                       StepResult& result);
  Rows ComputeLogits(Pass pass, const LayerStack& layers, Rows residual,
                     std::span<const int32_t> rows);
  // Scores the buffers' tokens. The logits are those of the rows from `first` on.
  void Score(Rows logits, int top, size_t first, std::vector<kernels::TokenScore>& scores);

  const model::ModelDescription& model_;
  kernels::Device& device_;
  kernels::Arena memory_;
  Buffers buffers_;
};

}  // namespace conclave::worker
