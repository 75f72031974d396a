// Joins neighbouring operations into one kernel, across the borders of sublayers, which need not
// know. An operation that could take in the next is held back until that comes, or until anything
// else uses the stream. Fusing changes no bit.
//
//   a multiply of a row or two  +  RmsNorm, or RotateAndStore, or Route and then GroupByExpert
//   CombineExperts              +  a progress mark, and then RmsNorm of its result
#pragma once

#include <variant>

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/multiplier.h"
#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/runtime/stream.h"

namespace conclave::kernels::cuda {

class Fusion {
 public:
  // Both must outlive it.
  Fusion(Stream& stream, Multiplier& multiplier) : stream_(stream), multiplier_(multiplier) {}

  // Each queues its operation, fused or not.
  void Project(const MultiplyJob& job);
  void RmsNorm(const NormJob& job);
  void RotateAndStore(const RotateAndStoreJob& job);
  void Route(const RouteJob& job);
  void GroupByExpert(const GroupJob& job);
  void CombineExperts(const CombineJob& job);
  void SetProgressMark(ProgressMark mark);

 private:
  template <typename Job>
  Job* Held() {
    return stream_.holds_work() ? std::get_if<Job>(&held_) : nullptr;
  }
  template <typename Job>
  void Hold(const Job& job);
  // Of the multiply that is held, if there is one and that is still empty.
  Epilogue* ClaimEpilogue();
  void Launch(const MultiplyJob& job);
  void Launch(const CombineJob& job);

  Stream& stream_;
  Multiplier& multiplier_;
  std::variant<MultiplyJob, CombineJob> held_;
};

}  // namespace conclave::kernels::cuda
