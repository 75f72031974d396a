#pragma once

#include <memory>

#include "coordinator/event_loop.h"
#include "coordinator/http/http_server.h"
#include "coordinator/inference.h"
#include "coordinator/metrics/response_metrics.h"

namespace conclave {

// The HTTP API of docs/api.md. All arguments must outlive it.
std::unique_ptr<HttpHandler> MakeRoutes(Inference& inference, ResponseMetrics& metrics,
                                        EventLoop& loop);

}  // namespace conclave
