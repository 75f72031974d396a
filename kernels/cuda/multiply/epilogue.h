// Row operations that the last block of a dense multiply runs, which spares them their launches.
#pragma once

#include "kernels/cuda/attention/attention.h"
#include "kernels/cuda/rows/experts.h"
#include "kernels/cuda/rows/rowwise.h"

namespace conclave::kernels::cuda {

struct Epilogue {
  // Counts the blocks that have finished. It is zero before a launch, and again after it.
  unsigned* ticket = nullptr;
  // One of the first three has rows, and `group` may follow `route`.
  NormJob norm;
  RotateAndStoreJob heads;
  RouteJob route;
  GroupJob group;

  constexpr bool is_set() const { return ticket != nullptr; }
};

}  // namespace conclave::kernels::cuda
