// The weights that a model calls for, and their shapes, whatever a checkpoint calls them.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "model/model_description.h"

namespace conclave::model {

// All but matrices are read with Checkpoint::ReadVector, row after row.
enum class WeightKind : uint8_t {
  kMatrix,
  kNorm,
  kValues,
  kExpertNumbers,
};

struct WeightShape {
  Role role = Role::kEmbedding;
  WeightKind kind = WeightKind::kMatrix;
  int rows = 0;  // 0 for a tensor of one dimension
  int columns = 0;
};

struct CompressorRoles {
  Role values;
  Role gates;
  Role position_bias;
  Role norm;
};
inline constexpr CompressorRoles kEntryCompressor = {Role::kEntryValues, Role::kEntryGates,
                                                     Role::kEntryPositionBias, Role::kEntryNorm};
inline constexpr CompressorRoles kIndexCompressor = {Role::kIndexValues, Role::kIndexGates,
                                                     Role::kIndexPositionBias, Role::kIndexNorm};

struct ConnectionRoles {
  Role projection;
  Role bases;
  Role scales;
};
inline constexpr ConnectionRoles kAttentionConnection = {
    Role::kAttentionMix, Role::kAttentionMixBases, Role::kAttentionMixScales};
inline constexpr ConnectionRoles kMlpConnection = {Role::kMlpMix, Role::kMlpMixBases,
                                                   Role::kMlpMixScales};
inline constexpr ConnectionRoles kHeadConnection = {Role::kHeadMix, Role::kHeadMixBases,
                                                    Role::kHeadMixScales};

// All of a layer's weights but the projections of its MLP and its experts.
std::vector<WeightShape> LayerShapes(const ModelDescription& model, const LayerSpec& layer);
// Gate, up and down.
std::array<WeightShape, 3> MlpShapes(const ModelDescription& model, int width);
// What lies before a prediction block's layer.
std::vector<WeightShape> BlockInputShapes(const ModelDescription& model);
// What lies between the last layer and the head, in the model and again in that block.
std::vector<WeightShape> FinalShapes(const ModelDescription& model);

// Quantizers leave some matrices alone without listing them.
bool IsUsuallyQuantized(Role matrix);

}  // namespace conclave::model
