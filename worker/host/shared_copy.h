// Memory that the processes of a machine fill once, and then share.
#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace conclave::worker {

// `bytes` of writable memory that starts on a page. The first process of this user to ask for a
// `name` runs `fill`, while the others wait. The memory is freed when the last of them lets go or
// dies. If `fill` fails, the next process to ask tries again.
absl::StatusOr<std::shared_ptr<std::byte>> SharedCopy(
    std::string_view name, size_t bytes,
    absl::FunctionRef<absl::Status(std::span<std::byte>)> fill);

}  // namespace conclave::worker
