#include "model/weight_shapes.h"

#include <algorithm>
#include <utility>

namespace conclave::model {
namespace {

class ShapeList {
 public:
  explicit ShapeList(const ModelDescription& model) : model_(model), hidden_(model.hidden_size) {}

  std::vector<WeightShape> OfLayer(const LayerSpec& layer) && {
    const AttentionSpec& attention = layer.attention;
    AddNorm(Role::kAttentionNorm, hidden_);
    if (attention.normalizes_output) AddNorm(Role::kAttentionOutputNorm, hidden_);
    if (const ExpansionSpec* expansion = attention.expansion()) {
      AddExpandedAttention(attention, *expansion);
    } else if (const CompressionSpec* compression = attention.compression()) {
      AddCompressedAttention(attention, *compression);
    } else {
      AddGroupedAttention(attention);
    }
    AddNorm(Role::kMlpNorm, hidden_);
    if (layer.normalizes_mlp_output()) AddNorm(Role::kMlpOutputNorm, hidden_);
    if (const MoeSpec* moe = layer.moe()) AddRouter(*moe);

    // A weight for each stream on the way in, another on the way out, and one for each pair.
    const int mixes = model_.streams.count * (2 + model_.streams.count);
    AddConnection(kAttentionConnection, mixes, 3);
    AddConnection(kMlpConnection, mixes, 3);
    return std::move(shapes_);
  }

  std::vector<WeightShape> BeforeBlock() && {
    AddNorm(Role::kBlockTokenNorm, hidden_);
    AddNorm(Role::kBlockStateNorm, hidden_);
    if (model_.prediction_block == PredictionBlock::kConcatenated) {
      AddMatrix(Role::kBlockInput, hidden_, 2 * hidden_);
    } else {
      AddMatrix(Role::kBlockTokenInput, hidden_, hidden_);
      AddMatrix(Role::kBlockStateInput, hidden_, hidden_);
    }
    return std::move(shapes_);
  }

  std::vector<WeightShape> BeforeHead() && {
    AddNorm(Role::kFinalNorm, hidden_);
    AddConnection(kHeadConnection, model_.streams.count, 1);
    return std::move(shapes_);
  }

 private:
  void AddMatrix(Role role, int rows, int columns) {
    shapes_.push_back({role, WeightKind::kMatrix, rows, columns});
  }
  void AddNorm(Role role, int size) { shapes_.push_back({role, WeightKind::kNorm, 0, size}); }
  void AddVector(Role role, int size) { shapes_.push_back({role, WeightKind::kValues, 0, size}); }

  void AddGroupedAttention(const AttentionSpec& spec) {
    const int queries = spec.heads * spec.head_size;
    const int keys = spec.kv_heads * spec.head_size;
    AddMatrix(Role::kQuery, queries, hidden_);
    AddMatrix(Role::kKey, keys, hidden_);
    AddMatrix(Role::kValue, keys, hidden_);
    AddMatrix(Role::kOutput, hidden_, queries);
    if (spec.has_biases) {
      AddVector(Role::kQueryBias, queries);
      AddVector(Role::kKeyBias, keys);
      AddVector(Role::kValueBias, keys);
    }
    if (spec.has_output_bias) AddVector(Role::kOutputBias, hidden_);
    if (spec.normalizes_heads) {
      AddNorm(Role::kQueryNorm, spec.head_size);
      AddNorm(Role::kKeyNorm, spec.head_size);
    }
  }

  void AddLatentQueries(const LatentSpec& spec, int width) {
    if (spec.query_rank == 0) return AddMatrix(Role::kQuery, width, hidden_);
    AddMatrix(Role::kQueryDown, spec.query_rank, hidden_);
    AddNorm(Role::kQueryDownNorm, spec.query_rank);
    AddMatrix(Role::kQueryUp, width, spec.query_rank);
  }

  void AddExpandedAttention(const AttentionSpec& spec, const ExpansionSpec& expansion) {
    const int rotary = spec.latent->rotary_size;
    AddLatentQueries(*spec.latent, spec.heads * (expansion.key_size + rotary));
    AddMatrix(Role::kLatent, spec.head_size, hidden_);
    AddNorm(Role::kLatentNorm, spec.head_size - rotary);
    AddMatrix(Role::kLatentUp, spec.heads * (expansion.key_size + expansion.value_size),
              spec.head_size - rotary);
    AddMatrix(Role::kOutput, hidden_, spec.heads * expansion.value_size);
  }

  void AddCompressedAttention(const AttentionSpec& spec, const CompressionSpec& compression) {
    const int queries = spec.heads * spec.head_size;
    const int outputs = compression.output_groups * compression.output_rank;
    AddLatentQueries(*spec.latent, queries);
    AddMatrix(Role::kLatent, spec.head_size, hidden_);
    AddNorm(Role::kLatentNorm, spec.head_size);
    AddVector(Role::kSinks, spec.heads);
    AddMatrix(Role::kOutputDown, outputs, queries / compression.output_groups);
    AddMatrix(Role::kOutput, hidden_, outputs);
    if (compression.ratio > 0) AddCompressor(kEntryCompressor, compression, spec.head_size);
    if (const IndexerSpec& indexer = compression.indexer; indexer.heads > 0) {
      AddMatrix(Role::kIndexQuery, indexer.heads * indexer.head_size, spec.latent->query_rank);
      AddMatrix(Role::kIndexWeights, indexer.heads, hidden_);
      AddCompressor(kIndexCompressor, compression, indexer.head_size);
    }
  }

  void AddCompressor(const CompressorRoles& roles, const CompressionSpec& spec, int entry_width) {
    const int width = entry_width * spec.runs_per_entry();
    AddMatrix(roles.values, width, hidden_);
    AddMatrix(roles.gates, width, hidden_);
    shapes_.push_back({roles.position_bias, WeightKind::kValues, spec.ratio, width});
    AddNorm(roles.norm, entry_width);
  }

  void AddRouter(const MoeSpec& moe) {
    AddMatrix(Role::kRouter, moe.experts, hidden_);
    if (moe.has_router_bias) AddVector(Role::kRouterBias, moe.experts);
    if (moe.routes_by_token) {
      shapes_.push_back({Role::kRouterTable, WeightKind::kExpertNumbers, model_.vocabulary_size,
                         moe.experts_per_token});
    }
  }

  void AddConnection(const ConnectionRoles& roles, int outputs, int scales) {
    if (model_.streams.count == 0) return;
    shapes_.push_back(
        {roles.projection, WeightKind::kValues, outputs, model_.streams.count * hidden_});
    AddVector(roles.bases, outputs);
    AddVector(roles.scales, scales);
  }

  const ModelDescription& model_;
  const int hidden_;
  std::vector<WeightShape> shapes_;
};

}  // namespace

std::vector<WeightShape> LayerShapes(const ModelDescription& model, const LayerSpec& layer) {
  return ShapeList(model).OfLayer(layer);
}

std::array<WeightShape, 3> MlpShapes(const ModelDescription& model, int width) {
  return {{{Role::kGate, WeightKind::kMatrix, width, model.hidden_size},
           {Role::kUp, WeightKind::kMatrix, width, model.hidden_size},
           {Role::kDown, WeightKind::kMatrix, model.hidden_size, width}}};
}

std::vector<WeightShape> BlockInputShapes(const ModelDescription& model) {
  return ShapeList(model).BeforeBlock();
}

std::vector<WeightShape> FinalShapes(const ModelDescription& model) {
  return ShapeList(model).BeforeHead();
}

bool IsUsuallyQuantized(Role matrix) {
  constexpr std::array kLeftAlone = {Role::kEmbedding,   Role::kHead,       Role::kRouter,
                                     Role::kEntryValues, Role::kEntryGates, Role::kIndexWeights,
                                     Role::kIndexValues, Role::kIndexGates, Role::kBlockInput};
  return std::ranges::find(kLeftAlone, matrix) == kLeftAlone.end();
}

}  // namespace conclave::model
