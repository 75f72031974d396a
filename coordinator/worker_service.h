// The gRPC server that workers dial: conclave.control.Control. It listens apart from the clients',
// so that workers can be kept on a network that clients cannot reach.
#pragma once

#include <memory>

#include <absl/status/statusor.h>

#include "coordinator/cluster/keeper.h"
#include "coordinator/cluster/options.h"
#include "net/event_loop.h"
#include "net/rpc/rpc_listener.h"

namespace conclave::coordinator {

// Fills in the control port if it was 0.
absl::StatusOr<std::unique_ptr<net::RpcListener>> ListenForWorkers(CoordinatorOptions& options,
                                                                   ClusterKeeper& keeper,
                                                                   net::EventLoop& loop);

}  // namespace conclave::coordinator
