// The operations that are defined by others. A device overrides those that it can do faster.
#include "kernels/device.h"
#include "kernels/latent_operations.h"

namespace conclave::kernels {

void Device::RotateAndStore(const GqaInputs& in, SequenceBatch batch, const PagedCache& cache) {
  NormAndRotate(in.queries, cache.head_size, in.query_norm, in.factors, in.pairing);
  NormAndRotate(in.keys, cache.head_size, in.key_norm, in.factors, in.pairing);
  StoreKeysAndValues(in.keys, in.values, batch, cache);
}

void LatentOperations::RotateAndStoreLatents(const LatentInputs& in, SequenceBatch batch,
                                             const LatentCache& cache) {
  NormAndRotateTail(in.latents, in.latent_rotation, in.factors);
  StoreLatents(in.latents, batch, cache);
  const int head_size = in.query_rotation.head_size;
  if (in.query_tails.data != nullptr) {
    CopyRuns(in.query_tails, {in.queries.count, in.heads(), in.factors.width},
             HeadsOf(in.queries, head_size, head_size - in.factors.width));
  }
  NormAndRotateTail(in.queries, in.query_rotation, in.factors);
}

void LatentOperations::AttendMla(const MlaAttention& mla, SequenceBatch batch, Rows out) {
  ProjectHeads(mla.inputs.queries, mla.to_latent, mla.absorbed());
  LatentInputs absorbed = mla.inputs;
  absorbed.queries = mla.absorbed();
  absorbed.query_rotation.head_size = mla.row_size();
  absorbed.query_tails = HeadsOf(mla.inputs.queries, mla.query_size(), mla.to_latent.inputs);
  RotateAndStoreLatents(absorbed, batch, mla.cache);
  AttendToLatents(mla.absorbed(), batch, mla.over_latents(), mla.attended());
  ProjectHeads(mla.attended(), mla.from_latent, out);
}

}  // namespace conclave::kernels
