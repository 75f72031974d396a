// vllm.grpc.engine.VllmEngine, which gateways speak.
#pragma once

#include <memory>

#include "conclave/control/control.pb.h"
#include "frontend/api/inference.h"
#include "frontend/rpc/client_calls.h"

namespace conclave::frontend {

inline constexpr const char* kVllmServiceName = "vllm.grpc.engine.VllmEngine";

class VllmService {
 public:
  // Both arguments must outlive the service.
  static std::unique_ptr<VllmService> Create(Inference& inference,
                                             const control::EngineSettings& engine);
  virtual ~VllmService() = default;

  // For registering with a server, which it must outlive.
  virtual grpc::Service* service() = 0;
  // Once that server has started.
  virtual void Serve(ClientCalls& calls) = 0;
};

}  // namespace conclave::frontend
