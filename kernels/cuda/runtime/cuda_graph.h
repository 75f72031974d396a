#pragma once

namespace conclave::kernels {

// Queued work that can be queued again at the cost of one launch for each of its legs. It must not
// outlive its device.
class CudaGraph {
 public:
  virtual ~CudaGraph() = default;
  // A failure shows in the next Synchronize.
  virtual void Replay() = 0;
};

}  // namespace conclave::kernels
