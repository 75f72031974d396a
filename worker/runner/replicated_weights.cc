#include "worker/runner/replicated_weights.h"

#include <tuple>

#include "base/status.h"
#include "model/size_limits.h"
#include "model/weight_shapes.h"
#include "worker/weights/weight_loader.h"

namespace conclave::worker {
namespace {

static_assert(model::kStreams.max <= kernels::kMaxStreams);

absl::StatusOr<kernels::HyperConnection> LoadConnection(const model::ConnectionRoles& roles,
                                                        int layer, WeightLoader& loader) {
  const model::StreamSpec& streams = loader.model().streams;
  kernels::HyperConnection connection = {.streams = streams.count,
                                         .iterations = streams.iterations,
                                         .epsilon = streams.epsilon,
                                         .norm_epsilon = loader.model().norm_epsilon};
  if (streams.count == 0) return connection;
  ASSIGN_OR_RETURN(connection.projection, loader.LoadValues({roles.projection, layer}));
  ASSIGN_OR_RETURN(connection.bases, loader.LoadValues({roles.bases, layer}));
  ASSIGN_OR_RETURN(connection.scales, loader.LoadValues({roles.scales, layer}));
  return connection;
}

absl::Status LoadGroupedAttention(int layer, WeightLoader& loader, AttentionWeights& weights) {
  const model::AttentionSpec& spec = loader.model().layers[layer].attention;
  for (const auto& [linear, weight, bias] : {
           std::tuple(&weights.query, model::Role::kQuery, model::Role::kQueryBias),
           std::tuple(&weights.key, model::Role::kKey, model::Role::kKeyBias),
           std::tuple(&weights.value, model::Role::kValue, model::Role::kValueBias),
       }) {
    loader.Queue({weight, layer}, linear->weight);
    if (spec.has_biases) {
      ASSIGN_OR_RETURN(linear->bias, loader.LoadValues({bias, layer}));
    }
  }
  if (spec.normalizes_heads) {
    ASSIGN_OR_RETURN(weights.query_norm, loader.LoadNorm({model::Role::kQueryNorm, layer}));
    ASSIGN_OR_RETURN(weights.key_norm, loader.LoadNorm({model::Role::kKeyNorm, layer}));
  }
  return absl::OkStatus();
}

absl::Status LoadAttention(int layer, Encoding cache_encoding, WeightLoader& loader,
                           AttentionWeights& weights) {
  const model::AttentionSpec& spec = loader.model().layers[layer].attention;
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(model::kAttentionConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.input_norm, loader.LoadNorm({model::Role::kAttentionNorm, layer}));
  RETURN_IF_ERROR(spec.latent ? LoadLatentWeights(layer, cache_encoding, loader, weights.latent)
                              : LoadGroupedAttention(layer, loader, weights));
  loader.Queue({model::Role::kOutput, layer}, weights.output.weight);
  if (spec.has_output_bias) {
    ASSIGN_OR_RETURN(weights.output.bias, loader.LoadValues({model::Role::kOutputBias, layer}));
  }
  if (spec.normalizes_output) {
    ASSIGN_OR_RETURN(weights.output_norm,
                     loader.LoadNorm({model::Role::kAttentionOutputNorm, layer}));
  }
  return absl::OkStatus();
}

absl::Status LoadMlp(int layer, WeightLoader& loader, MlpWeights& weights) {
  const model::LayerSpec& spec = loader.model().layers[layer];
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(model::kMlpConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.input_norm, loader.LoadNorm({model::Role::kMlpNorm, layer}));
  if (spec.normalizes_mlp_output()) {
    ASSIGN_OR_RETURN(weights.output_norm, loader.LoadNorm({model::Role::kMlpOutputNorm, layer}));
  }
  if (const model::MoeSpec* moe = spec.moe()) {
    loader.Queue({model::Role::kRouter, layer}, weights.router);
    if (moe->has_router_bias) {
      ASSIGN_OR_RETURN(weights.router_bias, loader.LoadValues({model::Role::kRouterBias, layer}));
    }
    if (moe->routes_by_token) {
      ASSIGN_OR_RETURN(weights.router_table,
                       loader.LoadExpertNumbers({model::Role::kRouterTable, layer}));
    }
  }
  if (spec.dense_width() > 0) {
    weights.w13.activation = loader.model().activation;
    weights.w13.limit = loader.model().gate_limit;
    loader.Queue({model::Role::kGate, layer}, weights.w13.gate);
    loader.Queue({model::Role::kUp, layer}, weights.w13.up);
    loader.Queue({model::Role::kDown, layer}, weights.w2);
  }
  return absl::OkStatus();
}

absl::Status LoadEnding(int layer, WeightLoader& loader, EndingWeights& weights) {
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(model::kHeadConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.norm, loader.LoadNorm({model::Role::kFinalNorm, layer}));
  return absl::OkStatus();
}

absl::Status LoadBlock(int layer, WeightLoader& loader, BlockWeights& weights) {
  ASSIGN_OR_RETURN(weights.token_norm, loader.LoadNorm({model::Role::kBlockTokenNorm, layer}));
  ASSIGN_OR_RETURN(weights.state_norm, loader.LoadNorm({model::Role::kBlockStateNorm, layer}));
  if (loader.model().prediction_block == model::PredictionBlock::kConcatenated) {
    loader.Queue({model::Role::kBlockInput, layer}, weights.input);
  } else {
    loader.Queue({model::Role::kBlockTokenInput, layer}, weights.token_input);
    loader.Queue({model::Role::kBlockStateInput, layer}, weights.state_input);
  }
  return LoadEnding(layer, loader, weights.ending);
}

}  // namespace

absl::StatusOr<ReplicatedWeights> LoadReplicatedWeights(const checkpoint::Checkpoint& checkpoint,
                                                        Encoding cache_encoding,
                                                        kernels::Device& device) {
  const model::ModelDescription& model = checkpoint.model();
  ReplicatedWeights weights{.memory =
                                kernels::Arena(device, kernels::Device::Usage::kFilledAtOnce)};
  WeightLoader loader(checkpoint, device, weights.memory);
  RETURN_IF_ERROR(loader.LoadVocabulary({model::Role::kEmbedding}, weights.embedding));
  weights.head = weights.embedding;
  if (!checkpoint.ties_head())
    RETURN_IF_ERROR(loader.LoadVocabulary({model::Role::kHead}, weights.head));
  RETURN_IF_ERROR(LoadEnding(model::WeightId::kNone, loader, weights.ending));
  for (const model::RopeSpec& rope : model.ropes) {
    ASSIGN_OR_RETURN(weights.inverse_frequencies.emplace_back(),
                     weights.memory.Copy(rope.inverse_frequencies));
  }
  weights.layers.resize(model.layers.size());
  for (int layer = 0; layer < std::ssize(model.layers); ++layer) {
    RETURN_IF_ERROR(LoadAttention(layer, cache_encoding, loader, weights.layers[layer].attention));
    RETURN_IF_ERROR(LoadMlp(layer, loader, weights.layers[layer].mlp));
  }
  if (model.has_prediction_block()) {
    RETURN_IF_ERROR(LoadBlock(model.main_layers(), loader, weights.block));
  }
  RETURN_IF_ERROR(loader.LoadQueued());
  loader.progress().Finish();
  return weights;
}

}  // namespace conclave::worker
