#include "kernels/cuda/libraries/library_multiplies.h"

#include "base/status.h"
#include "kernels/cuda/libraries/float8_experts.h"

namespace conclave::kernels::cuda {

LibraryMultiplies::LibraryMultiplies(Stream& stream, const cudaDeviceProp& card, Scratch scratch,
                                     Scratch staging)
    : stream_(stream),
      is_hopper_(card.major == 9 && card.minor == 0),
      multiprocessors_(card.multiProcessorCount),
      scratch_(scratch),
      staging_(staging) {}

std::string LibraryMultiplies::Describe() const {
  std::string text = cublas_.ok() ? "with cuBLASLt"
                                  : fmt::format("without cuBLASLt: {}", Message(cublas_.status()));
  if (lacks_algorithms_) text += ", except for shapes that it has no algorithm for";
  if (takes_float8_dense_) text += ", FP8 dense layers by cuBLASLt";
  if (takes_float8_experts_) text += ", FP8 experts by CUTLASS";
  return text;
}

absl::Status LibraryMultiplies::AdmitFloat8(Device& device, MultiplyKind kind) {
  if (!is_hopper_) return absl::OkStatus();
  const bool is_dense = kind == MultiplyKind::kDense;
  bool& admitted = is_dense ? takes_float8_dense_ : takes_float8_experts_;
  admitted = true;
  const absl::Status status = is_dense && !cublas_.ok() ? cublas_.status() : Compare(device, kind);
  admitted = status.ok();
  if (admitted) return status;
  return WithContext(
      status, fmt::format("FP8 {} use the portable kernel", is_dense ? "dense layers" : "experts"));
}

absl::Status LibraryMultiplies::Compare(Device& device, MultiplyKind kind) {
  // An earlier failure is not the library's, and must not be forgiven.
  RETURN_IF_ERROR(device.Synchronize());
  const uint64_t declined_before = declined_jobs_;
  absl::Status status = CompareFloat8WithCpu(device, kind);
  // The portable kernel would have passed in its place.
  if (declined_jobs_ != declined_before) {
    status.Update(Unavailable("the library has no algorithm for the comparison's shapes"));
  }
  stream_.ForgiveFailure();
  return status;
}

absl::StatusOr<bool> LibraryMultiplies::Multiply(const MultiplyJob& job) {
  ASSIGN_OR_RETURN(const bool queued, job.grouped() ? MultiplyExperts(job) : MultiplyDense(job));
  if (!queued) ++declined_jobs_;
  return queued;
}

absl::StatusOr<bool> LibraryMultiplies::MultiplyDense(const MultiplyJob& job) {
  if (!cublas_.ok() || !Cublas::Suits(job)) return false;
  if (job.projections[0].weight.format.is_quantized() && !takes_float8_dense_) return false;
  ASSIGN_OR_RETURN(const bool queued,
                   (*cublas_)->Multiply(stream_.get(), multiprocessors_, scratch_, staging_, job));
  lacks_algorithms_ |= !queued;
  return queued;
}

absl::StatusOr<bool> LibraryMultiplies::MultiplyExperts(const MultiplyJob& job) {
  // Up to a tile of rows an expert, the own kernel's one launch is set against three or four.
  if (!takes_float8_experts_ || !job.groups.are_block_float8 ||
      !job.has_more_rows_than(kTiledRows) || !HasAlignedRuns(job.in) ||
      !HasAlignedRuns(job.projections[0].out)) {
    return false;
  }
  return MultiplyFloat8Experts(stream_.get(), multiprocessors_, staging_, scratch_, job);
}

}  // namespace conclave::kernels::cuda
