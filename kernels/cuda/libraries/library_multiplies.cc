#include "kernels/cuda/libraries/library_multiplies.h"

#include "base/status.h"
#include "kernels/cuda/libraries/library_experts.h"
#include "kernels/cuda/libraries/library_uses.h"

namespace conclave::kernels::cuda {
namespace {

// Enough that slices of the usual shapes have thousands of rows.
constexpr size_t kStagingBytes = 64 << 20;
// The first multiply of two of Kimi K2's experts, or of seven of DeepSeek V4-Flash's.
constexpr size_t kWidenedWeightBytes = 128 << 20;

}  // namespace

absl::Status LibraryMultiplies::Load(Allocator& allocator) {
  const auto admits_any = [&](auto... libraries) { return (gates_.admits(libraries) || ...); };
  const bool uses_cublas = admits_any(Library::kDense, Library::kFloat8Dense);
  const bool widens = admits_any(Library::kMxfp4Experts, Library::kFourBitExperts);
  if (uses_cublas || widens || admits_any(Library::kBfloat16Experts, Library::kFloat8Experts)) {
    ASSIGN_OR_RETURN(staging_, allocator.AllocateScratch(kStagingBytes));
  }
  if (widens) {
    ASSIGN_OR_RETURN(widened_weights_, allocator.AllocateScratch(kWidenedWeightBytes));
  }
  if (uses_cublas) {
    ASSIGN_OR_RETURN(cublas_, Cublas::Load());
  }
  return absl::OkStatus();
}

absl::StatusOr<bool> LibraryMultiplies::Multiply(const MultiplyJob& job) {
  ASSIGN_OR_RETURN(const bool queued, job.grouped() ? MultiplyGrouped(job) : MultiplyDense(job));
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

absl::StatusOr<bool> LibraryMultiplies::MultiplyGrouped(const MultiplyJob& job) {
  const std::optional<ExpertsLibrary> choice = LibraryFor(job.groups.held.format);
  if (!choice || !gates_.admits(choice->library) || !job.has_more_rows_than(choice->rows) ||
      job.groups.biases != nullptr || !HasAlignedRuns(job.in) ||
      !HasAlignedRuns(job.projections[0].out)) {
    return false;
  }
  return MultiplyExperts(stream_.get(), multiprocessors_,
                         {.rows = staging_, .products = scratch_, .weights = widened_weights_},
                         job);
}

}  // namespace conclave::kernels::cuda
