// The tier in host memory.
#pragma once

#include <memory>
#include <string_view>

#include <absl/status/statusor.h>

#include "worker/tiers/page_log.h"

namespace conclave::worker {

// The processes of a machine that give the same name and shape share it, and it lasts as long as
// any of them. Its memory is committed as it fills.
absl::StatusOr<std::unique_ptr<PageLog>> OpenHostLog(std::string_view name, PageLog::Shape shape);

}  // namespace conclave::worker
