#include "kernels/cuda/library_multiplies.h"

#include "base/status.h"
#include "kernels/cuda/float8_experts.h"
#include "kernels/cuda/float8_operands.h"

namespace conclave::cuda {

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
  if (dense_.admitted) text += ", FP8 dense layers by cuBLASLt";
  if (experts_.admitted) text += ", FP8 experts by CUTLASS";
  return text;
}

void LibraryMultiplies::NotePacked(const MatrixFormat& format) {
  all_block_float8_.try_emplace({format.rows, format.columns}, true).first->second &=
      IsBlockFloat8(format);
}

std::vector<absl::Status> LibraryMultiplies::AdmitFloat8(Device& device) {
  std::vector<absl::Status> refusals;
  if (!is_hopper_) return refusals;
  const auto note = [&](const absl::Status& status, const char* what) {
    if (status.ok()) return;
    refusals.push_back(WithContext(status, fmt::format("FP8 {} use the portable kernel", what)));
  };
  note(cublas_.ok() ? Admit(device, MultiplyKind::kDense, dense_) : cublas_.status(),
       "dense layers");
  note(Admit(device, MultiplyKind::kGrouped, experts_), "experts");
  return refusals;
}

absl::Status LibraryMultiplies::Admit(Device& device, MultiplyKind kind, Float8Path& path) {
  // An earlier failure is not the library's, and must not be forgiven.
  RETURN_IF_ERROR(device.Synchronize());
  // What the model's matrices were must not decide where the comparison's go, nor the reverse.
  auto packed = std::exchange(all_block_float8_, {});
  path = {.admitted = true};
  absl::Status status = CompareFloat8WithCpu(device, kind);
  if (path.has_declined) status.Update(Unavailable("the library has no algorithm for them"));
  path.admitted = status.ok();
  all_block_float8_ = std::move(packed);
  stream_.ForgiveFailure();
  return status;
}

bool LibraryMultiplies::SuitsCutlass(const MultiplyJob& job) const {
  const Rows out = job.projections[0].out;
  const auto found = all_block_float8_.find({out.width, job.in.width});
  return found != all_block_float8_.end() && found->second && job.has_many_rows() &&
         HasAlignedRuns(job.in) && HasAlignedRuns(out);
}

absl::StatusOr<bool> LibraryMultiplies::Multiply(const MultiplyJob& job) {
  if (job.grouped()) {
    if (!experts_.admitted || !SuitsCutlass(job)) return false;
    return MultiplyFloat8Experts(stream_.get(), multiprocessors_, staging_, scratch_, job);
  }
  if (!cublas_.ok() || !Cublas::Suits(job)) return false;
  const bool is_float8 = job.projections[0].weight.format.is_quantized();
  if (is_float8 && !dense_.admitted) return false;
  ASSIGN_OR_RETURN(const bool queued, (*cublas_)->Multiply(stream_.get(), scratch_, staging_, job));
  if (!queued) (is_float8 ? dense_.has_declined : lacks_algorithms_) = true;
  return queued;
}

}  // namespace conclave::cuda
