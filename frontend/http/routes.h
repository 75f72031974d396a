#pragma once

#include <memory>

#include "frontend/api/inference.h"
#include "frontend/metrics/response_metrics.h"
#include "net/event_loop.h"
#include "net/http/http_server.h"

namespace conclave::frontend {

// The HTTP API of docs/api.md. All arguments must outlive it.
std::unique_ptr<net::HttpHandler> MakeRoutes(Inference& inference, ResponseMetrics& metrics,
                                             net::EventLoop& loop);

}  // namespace conclave::frontend
