// A rank's proxy thread, which serves the other ranks of its machine and makes them wait for it.
//
// NCCL connects those only through PXN or to register a buffer, and can sometimes drop them. Here
// they are always connected and never dropped, which is the worst case.
#pragma once

#include <atomic>
#include <thread>
#include <vector>

#include "tests/cuda_host/nccl_mesh.h"

namespace conclave::kernels::cuda_host {

class Proxy {
 public:
  // `mesh` is connected, is used for nothing else, and must outlive the proxy.
  Proxy(const Mesh& mesh, std::vector<int> local_peers);
  // Blocks until every local peer has destroyed its own, or has exited.
  ~Proxy();

  // Blocks until every local peer's thread has answered, or the mesh is aborted.
  void AskLocalPeers();

 private:
  void Tell(int peer, char message) const;
  void Serve();

  const Mesh& mesh_;
  const std::vector<int> local_peers_;
  std::atomic<size_t> answers_ = 0;
  std::thread thread_;
};

}  // namespace conclave::kernels::cuda_host
