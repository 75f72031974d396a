#include "worker/runner/pass_input.h"

#include <array>

namespace conclave::worker {
namespace {

class PassInput {
 public:
  PassInput(int rows, const model::ModelDescription& model, const ReplicatedWeights& weights,
            const Workspace& space, kernels::Device& device)
      : model_(model),
        weights_(weights),
        space_(space),
        device_(device),
        rows_(rows),
        width_(model.hidden_size),
        residual_{space.residual, rows, width_},
        normed_{space.normed, rows, width_} {}

  void OfModel() {
    Embed();
    if (model_.streams.count > 0) CopyToStreams();
  }

  // A state is taken as the head saw it, after `final_norm`.
  void Concatenate(kernels::Norm final_norm) {
    const kernels::Rows joined{space_.block_scratch, rows_, 2 * width_};
    const auto copy_normed_to = [&](float* half) {
      device_.latent().CopyRuns({normed_.data, width_, 0}, {rows_, 1, width_},
                                {half, joined.width, 0});
    };
    device_.GatherRows(residual_, space_.state_rows, normed_);
    device_.RmsNorm(normed_, final_norm, residual_);
    device_.RmsNorm(residual_, weights_.block.state_norm, normed_);
    copy_normed_to(joined.data + width_);
    Embed();
    device_.RmsNorm(residual_, weights_.block.token_norm, normed_);
    copy_normed_to(joined.data);
    device_.Project(
        joined, std::array{kernels::Projection{.weight = weights_.block.input, .out = residual_}});
  }

  // Each stream is normed and projected as a row of its own.
  void SumInStreams() {
    const BlockWeights& block = weights_.block;
    const int count = model_.streams.count;
    const kernels::Rows gathered{space_.block_scratch, rows_ * count, width_};
    const kernels::Rows states{gathered.row(gathered.count), gathered.count, width_};
    device_.GatherRows({space_.streams, rows_, count * width_}, space_.state_rows,
                       {gathered.data, rows_, count * width_});
    device_.RmsNorm(gathered, block.state_norm, states);

    Embed();
    device_.RmsNorm(residual_, block.token_norm, normed_);
    device_.Project(normed_,
                    std::array{kernels::Projection{.weight = block.token_input, .out = residual_}});
    CopyToStreams();
    device_.Project(states,
                    std::array{kernels::Projection{.weight = block.state_input,
                                                   .out = {space_.streams, states.count, width_},
                                                   .accumulate = true}});
  }

 private:
  void Embed() {
    device_.Embed(weights_.embedding, space_.tokens, model_.embedding_scale, residual_);
  }

  void CopyToStreams() {
    const int count = model_.streams.count;
    device_.latent().CopyRuns({residual_.data, width_, 0}, {rows_, count, width_},
                              {space_.streams, int64_t{count} * width_, width_});
  }

  const model::ModelDescription& model_;
  const ReplicatedWeights& weights_;
  const Workspace& space_;
  kernels::Device& device_;
  const int rows_;
  const int width_;
  const kernels::Rows residual_;
  const kernels::Rows normed_;
};

}  // namespace

size_t BlockScratchWidth(const model::ModelDescription& model) {
  if (!model.has_prediction_block()) return 0;
  const bool has_streams = model.prediction_block == model::PredictionBlock::kSummedInStreams;
  return size_t{2} * model.hidden_size * (has_streams ? model.streams.count : 1);
}

void QueuePassInput(Pass pass, int rows, const model::ModelDescription& model,
                    const ReplicatedWeights& weights, const Workspace& space,
                    kernels::Device& device) {
  PassInput input(rows, model, weights, space, device);
  if (pass == Pass::kModel) return input.OfModel();
  if (model.prediction_block == model::PredictionBlock::kSummedInStreams)
    return input.SumInStreams();
  input.Concatenate((pass == Pass::kFirstDraft ? weights.ending : weights.block.ending).norm);
}

}  // namespace conclave::worker
