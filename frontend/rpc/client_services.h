// The gRPC server for clients: conclave.v1.Inference and vLLM's engine, with the standard health
// and reflection services.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "conclave/control/control.pb.h"
#include "frontend/api/inference.h"
#include "frontend/api/options.h"
#include "frontend/metrics/response_metrics.h"
#include "net/event_loop.h"
#include "net/rpc/rpc_listener.h"

namespace conclave::frontend {

// Fills in the gRPC port if it was 0. All arguments must outlive the listener.
absl::StatusOr<std::unique_ptr<net::RpcListener>> ListenForClients(
    FrontEndOptions& options, const control::EngineSettings& engine, Inference& inference,
    ResponseMetrics& metrics, net::EventLoop& loop);

}  // namespace conclave::frontend
