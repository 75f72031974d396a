#include "kernels/cuda/libraries/library_multiplies.h"

#include "base/status.h"
#include "kernels/cuda/libraries/float8_experts.h"

namespace conclave::kernels::cuda {
namespace {

bool NeedsCublas(const LibraryGates& gates) {
  return gates.admits(Library::kDense) || gates.admits(Library::kFloat8Dense);
}

}  // namespace

bool LibraryMultiplies::IsNeeded(const LibraryGates& gates) {
  return NeedsCublas(gates) || gates.admits(Library::kFloat8Experts);
}

absl::Status LibraryMultiplies::Load() {
  if (NeedsCublas(gates_)) {
    ASSIGN_OR_RETURN(cublas_, Cublas::Load());
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> LibraryMultiplies::Multiply(const MultiplyJob& job) {
  ASSIGN_OR_RETURN(const bool queued, job.grouped() ? MultiplyExperts(job) : MultiplyDense(job));
  if (queued) gates_.CountJob();
  return queued;
}

absl::StatusOr<bool> LibraryMultiplies::MultiplyDense(const MultiplyJob& job) {
  const bool is_float8 = job.projections[0].weight.format.is_quantized();
  if (!gates_.admits(is_float8 ? Library::kFloat8Dense : Library::kDense) || !Cublas::Suits(job)) {
    return false;
  }
  return cublas_->Multiply(stream_.get(), multiprocessors_, scratch_, staging_, job);
}

absl::StatusOr<bool> LibraryMultiplies::MultiplyExperts(const MultiplyJob& job) {
  // Up to a tile of rows an expert, the own kernel's one launch is set against three or four.
  if (!gates_.admits(Library::kFloat8Experts) || !job.groups.are_block_float8 ||
      !job.has_more_rows_than(kTiledRows) || !HasAlignedRuns(job.in) ||
      !HasAlignedRuns(job.projections[0].out)) {
    return false;
  }
  return MultiplyFloat8Experts(stream_.get(), multiprocessors_, staging_, scratch_, job);
}

}  // namespace conclave::kernels::cuda
