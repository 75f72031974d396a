#include "worker/model/replicated_weights.h"

#include <tuple>

#include "base/status.h"
#include "checkpoint/size_limits.h"
#include "checkpoint/weight_shapes.h"
#include "worker/model/weight_loader.h"

namespace conclave {
namespace {

static_assert(kStreams.max <= kMaxStreams);

absl::StatusOr<HyperConnection> LoadConnection(const ConnectionRoles& roles, int layer,
                                               WeightLoader& loader) {
  const StreamSpec& streams = loader.model().streams;
  HyperConnection connection = {.streams = streams.count,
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
  const AttentionSpec& spec = loader.model().layers[layer].attention;
  for (const auto& [linear, weight, bias] : {
           std::tuple(&weights.query, Role::kQuery, Role::kQueryBias),
           std::tuple(&weights.key, Role::kKey, Role::kKeyBias),
           std::tuple(&weights.value, Role::kValue, Role::kValueBias),
       }) {
    loader.Queue({weight, layer}, linear->weight);
    if (spec.has_biases) {
      ASSIGN_OR_RETURN(linear->bias, loader.LoadValues({bias, layer}));
    }
  }
  if (spec.normalizes_heads) {
    ASSIGN_OR_RETURN(weights.query_norm, loader.LoadNorm({Role::kQueryNorm, layer}));
    ASSIGN_OR_RETURN(weights.key_norm, loader.LoadNorm({Role::kKeyNorm, layer}));
  }
  return absl::OkStatus();
}

absl::Status LoadAttention(int layer, Encoding cache_encoding, WeightLoader& loader,
                           AttentionWeights& weights) {
  const AttentionSpec& spec = loader.model().layers[layer].attention;
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(kAttentionConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.input_norm, loader.LoadNorm({Role::kAttentionNorm, layer}));
  RETURN_IF_ERROR(spec.latent ? LoadLatentWeights(layer, cache_encoding, loader, weights.latent)
                              : LoadGroupedAttention(layer, loader, weights));
  loader.Queue({Role::kOutput, layer}, weights.output.weight);
  if (spec.has_output_bias) {
    ASSIGN_OR_RETURN(weights.output.bias, loader.LoadValues({Role::kOutputBias, layer}));
  }
  if (spec.normalizes_output) {
    ASSIGN_OR_RETURN(weights.output_norm, loader.LoadNorm({Role::kAttentionOutputNorm, layer}));
  }
  return absl::OkStatus();
}

absl::Status LoadMlp(int layer, WeightLoader& loader, MlpWeights& weights) {
  const LayerSpec& spec = loader.model().layers[layer];
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(kMlpConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.input_norm, loader.LoadNorm({Role::kMlpNorm, layer}));
  if (spec.normalizes_mlp_output()) {
    ASSIGN_OR_RETURN(weights.output_norm, loader.LoadNorm({Role::kMlpOutputNorm, layer}));
  }
  if (const MoeSpec* moe = spec.moe()) {
    loader.Queue({Role::kRouter, layer}, weights.router);
    if (moe->has_router_bias) {
      ASSIGN_OR_RETURN(weights.router_bias, loader.LoadValues({Role::kRouterBias, layer}));
    }
    if (moe->routes_by_token) {
      ASSIGN_OR_RETURN(weights.router_table, loader.LoadExpertNumbers({Role::kRouterTable, layer}));
    }
  }
  if (spec.dense_width() > 0) {
    weights.w13.activation = loader.model().activation;
    weights.w13.limit = loader.model().gate_limit;
    loader.Queue({Role::kGate, layer}, weights.w13.gate);
    loader.Queue({Role::kUp, layer}, weights.w13.up);
    loader.Queue({Role::kDown, layer}, weights.w2);
  }
  return absl::OkStatus();
}

absl::Status LoadEnding(int layer, WeightLoader& loader, EndingWeights& weights) {
  ASSIGN_OR_RETURN(weights.connection, LoadConnection(kHeadConnection, layer, loader));
  ASSIGN_OR_RETURN(weights.norm, loader.LoadNorm({Role::kFinalNorm, layer}));
  return absl::OkStatus();
}

absl::Status LoadBlock(int layer, WeightLoader& loader, BlockWeights& weights) {
  ASSIGN_OR_RETURN(weights.token_norm, loader.LoadNorm({Role::kBlockTokenNorm, layer}));
  ASSIGN_OR_RETURN(weights.state_norm, loader.LoadNorm({Role::kBlockStateNorm, layer}));
  if (loader.model().prediction_block == PredictionBlock::kConcatenated) {
    loader.Queue({Role::kBlockInput, layer}, weights.input);
  } else {
    loader.Queue({Role::kBlockTokenInput, layer}, weights.token_input);
    loader.Queue({Role::kBlockStateInput, layer}, weights.state_input);
  }
  return LoadEnding(layer, loader, weights.ending);
}

}  // namespace

absl::StatusOr<ReplicatedWeights> LoadReplicatedWeights(const Checkpoint& checkpoint,
                                                        Encoding cache_encoding, Device& device) {
  const ModelDescription& model = checkpoint.model();
  ReplicatedWeights weights{.memory = Arena(device, Device::Usage::kFilledAtOnce)};
  WeightLoader loader(checkpoint, device, weights.memory);
  RETURN_IF_ERROR(loader.LoadVocabulary({Role::kEmbedding}, weights.embedding));
  weights.head = weights.embedding;
  if (!checkpoint.ties_head()) RETURN_IF_ERROR(loader.LoadVocabulary({Role::kHead}, weights.head));
  RETURN_IF_ERROR(LoadEnding(WeightId::kNone, loader, weights.ending));
  for (const RopeSpec& rope : model.ropes) {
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

}  // namespace conclave
