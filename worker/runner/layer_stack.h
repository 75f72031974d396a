// The one loop over the layers, for every family and every device. It knows no kind of sublayer.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>

#include "checkpoint/checkpoint.h"
#include "worker/layers/dspark.h"
#include "worker/layers/ngram_embedding.h"
#include "worker/layers/pass_input.h"
#include "worker/layers/residual.h"
#include "worker/layers/sublayer.h"
#include "worker/runner/workspace.h"

namespace conclave::worker {

class LayerStack {
 public:
  // `model`, the cache's pages and `experts` must outlive the stack. A dry run needs no experts.
  LayerStack(const model::ModelDescription& model, ReplicatedWeights weights,
             const CacheStorage& cache, const ExpertShard* experts);
  // Reads no weight, and can only be queued on DryDevice().
  static LayerStack ForDryRun(const checkpoint::Checkpoint& checkpoint);

  const model::ModelDescription& model() const { return model_; }
  const kernels::Matrix& head() const { return head_; }
  const MarkovHead& markov_head() const { return markov_head_; }
  // The norm between the pass's last layer and the head.
  kernels::Norm FinalNorm(Pass pass) const { return Ending(pass).input_norm(); }
  void AddShapes(kernels::SelfCheckShapes& shapes) const;

  // Queues the pass's layers, which leave the head's input in the workspace's residual rows. A rank
  // with no rows takes the same path, and so serves its experts to the others. `on_layer` is called
  // after each of the model's.
  absl::Status Queue(PassShape shape, Workspace& space, ExpertExchange& exchange,
                     kernels::Device& device, absl::FunctionRef<void()> on_layer) const;

 private:
  struct JoinedSublayer {
    Junction junction;
    std::unique_ptr<const Sublayer> sublayer;
  };
  struct Layer {
    std::optional<NgramEmbedding> ngrams;
    std::vector<JoinedSublayer> sublayers;  // attention comes first
  };

  PassContext BeginPass(PassShape shape, Workspace& space, ExpertExchange& exchange,
                        kernels::Device& device, std::vector<Rows>& rotary_factors) const;
  absl::Status QueueModel(PassShape shape, Workspace& space, PassContext pass,
                          absl::FunctionRef<void()> on_layer) const;
  absl::Status QueueDrafter(Pass kind, const Workspace& space, const PassContext& pass) const;
  static absl::Status QueueSublayers(const Layer& layer, const PassContext& pass,
                                     Residual residual);

  LayerParts PartsOf(int layer, const CacheStorage& cache, const ExpertShard* experts);
  const Junction& Ending(Pass pass) const {
    return pass == Pass::kModel ? ending_ : *drafter_ending_;
  }

  const model::ModelDescription& model_;
  ReplicatedWeights weights_;
  Embedding embedding_;
  std::vector<Layer> layers_;  // a drafter's are the last
  Junction ending_;
  kernels::Matrix head_;
  std::optional<MtpInput> mtp_input_;
  std::optional<DsparkContext> dspark_context_;
  MarkovHead markov_head_;
  std::optional<Junction> drafter_ending_;
};

}  // namespace conclave::worker
