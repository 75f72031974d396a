#include "worker/runner/latent_weights.h"

#include "base/status.h"
#include "model/weight_shapes.h"
#include "worker/weights/matrix_cuts.h"
#include "worker/weights/weight_loader.h"

namespace conclave::worker {
namespace {

Encoding KeyEncoding(const MatrixFormat& stored, Encoding cache_encoding) {
  if (!stored.is_quantized()) return stored.encoding;
  return cache_encoding == Encoding::kFloat32 ? Encoding::kFloat32 : Encoding::kBfloat16;
}

absl::StatusOr<kernels::Norm> LoadInnerNorm(model::WeightId id, WeightLoader& loader) {
  ASSIGN_OR_RETURN(kernels::Norm norm, loader.LoadNorm(id));
  norm.epsilon = loader.model().layers[id.layer].attention.latent->norm_epsilon;
  return norm;
}

// Each head's rows are its keys and then its values.
absl::Status CutIntoHeads(const HostMatrix& stored, const model::AttentionSpec& spec,
                          Encoding cache_encoding, WeightLoader& loader, LatentWeights& weights) {
  const auto [key_size, value_size] = *spec.expansion();
  const int stride = key_size + value_size;
  ASSIGN_OR_RETURN(
      const std::vector<HostMatrix> keys,
      CutAndTransposeRows(stored, {spec.heads, 0, key_size, stride},
                          KeyEncoding(stored.format, cache_encoding), loader.device()));
  ASSIGN_OR_RETURN(weights.to_latent, loader.PackTable(keys));
  ASSIGN_OR_RETURN(weights.from_latent,
                   loader.PackTable(CutRows(stored, {spec.heads, key_size, value_size, stride})));
  return absl::OkStatus();
}

absl::Status LoadCompressor(const model::CompressorRoles& roles, int layer, WeightLoader& loader,
                            CompressorWeights& weights) {
  loader.Queue({roles.values, layer}, weights.values);
  loader.Queue({roles.gates, layer}, weights.gates);
  ASSIGN_OR_RETURN(weights.position_bias, loader.LoadValues({roles.position_bias, layer}));
  ASSIGN_OR_RETURN(weights.norm, LoadInnerNorm({roles.norm, layer}, loader));
  return absl::OkStatus();
}

absl::Status LoadCompression(int layer, const model::CompressionSpec& spec, WeightLoader& loader,
                             LatentWeights& weights) {
  ASSIGN_OR_RETURN(weights.sinks, loader.LoadValues({model::Role::kSinks, layer}));
  const RowRuns groups = {spec.output_groups, 0, spec.output_rank, spec.output_rank};
  loader.Queue({model::Role::kOutputDown, layer},
               [&, groups](const HostMatrix& stored) -> absl::Status {
                 ASSIGN_OR_RETURN(weights.from_latent, loader.PackTable(CutRows(stored, groups)));
                 return absl::OkStatus();
               });
  if (spec.ratio == 0) return absl::OkStatus();
  RETURN_IF_ERROR(LoadCompressor(model::kEntryCompressor, layer, loader, weights.entries));
  if (spec.indexer.heads == 0) return absl::OkStatus();
  loader.Queue({model::Role::kIndexQuery, layer}, weights.index_query);
  loader.Queue({model::Role::kIndexWeights, layer}, weights.index_weights);
  return LoadCompressor(model::kIndexCompressor, layer, loader, weights.index_keys);
}

}  // namespace

absl::Status LoadLatentWeights(int layer, Encoding cache_encoding, WeightLoader& loader,
                               LatentWeights& weights) {
  const model::AttentionSpec& spec = loader.model().layers[layer].attention;
  if (spec.latent->query_rank > 0) {
    loader.Queue({model::Role::kQueryDown, layer}, weights.query_down);
    ASSIGN_OR_RETURN(weights.query_down_norm,
                     LoadInnerNorm({model::Role::kQueryDownNorm, layer}, loader));
    loader.Queue({model::Role::kQueryUp, layer}, weights.query);
  } else {
    loader.Queue({model::Role::kQuery, layer}, weights.query);
  }
  loader.Queue({model::Role::kLatent, layer}, weights.latent);
  ASSIGN_OR_RETURN(weights.latent_norm, LoadInnerNorm({model::Role::kLatentNorm, layer}, loader));

  if (const model::CompressionSpec* compression = spec.compression()) {
    return LoadCompression(layer, *compression, loader, weights);
  }
  loader.Queue({model::Role::kLatentUp, layer}, [&, cache_encoding](const HostMatrix& stored) {
    return CutIntoHeads(stored, spec, cache_encoding, loader, weights);
  });
  return absl::OkStatus();
}

uint64_t BytesAddedByDecoding(const checkpoint::Checkpoint& checkpoint, Encoding cache_encoding) {
  uint64_t added = 0;
  const std::vector<model::LayerSpec>& layers = checkpoint.model().layers;
  for (int layer = 0; layer < std::ssize(layers); ++layer) {
    const model::AttentionSpec& spec = layers[layer].attention;
    if (spec.expansion() == nullptr) continue;
    MatrixFormat keys = checkpoint.Format({model::Role::kLatentUp, layer});
    keys.rows = spec.heads * spec.expansion()->key_size;
    const MatrixFormat decoded = {KeyEncoding(keys, cache_encoding), keys.rows, keys.columns};
    if (decoded.bytes() > keys.bytes()) added += decoded.bytes() - keys.bytes();
  }
  return added;
}

}  // namespace conclave::worker
