// The job on which each library is tried.
#pragma once

#include <functional>

#include "kernels/cuda/libraries/library.h"
#include "kernels/self_check/probe.h"

namespace conclave::kernels::cuda {

struct TrialJob {
  // Both sides round to bfloat16, in different places.
  static constexpr float kUsualTolerance = 0x1p-5F;

  std::function<void()> queue;  // gives the same result each time
  Rows out;
  float tolerance = kUsualTolerance;  // as in self_check::Case
};

// Its size follows the card's, and on a large one is that of a usual step. `probe` must
// outlive it.
TrialJob MakeTrialJob(Library library, int multiprocessors, self_check::Probe& probe);

}  // namespace conclave::kernels::cuda
