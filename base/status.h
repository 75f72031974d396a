// Expected failures are returned as absl::Status; only a broken invariant aborts.
#pragma once

#include <string_view>
#include <utility>

#include <absl/status/status.h>
#include <absl/status/statusor.h>
#include <fmt/core.h>

namespace conclave {

// Builds errors of one code from a format string: `InvalidArgument("top_p is {}", top_p)`.
struct ErrorFactory {
  absl::StatusCode code;

  template <typename... Args>
  absl::Status operator()(fmt::format_string<Args...> format, Args&&... args) const {
    return absl::Status(code, fmt::format(format, std::forward<Args>(args)...));
  }
};

// NOLINTBEGIN(readability-identifier-naming): these are called like functions.
inline constexpr ErrorFactory Cancelled{absl::StatusCode::kCancelled};
inline constexpr ErrorFactory DataLoss{absl::StatusCode::kDataLoss};
inline constexpr ErrorFactory FailedPrecondition{absl::StatusCode::kFailedPrecondition};
inline constexpr ErrorFactory Internal{absl::StatusCode::kInternal};
inline constexpr ErrorFactory InvalidArgument{absl::StatusCode::kInvalidArgument};
inline constexpr ErrorFactory NotFound{absl::StatusCode::kNotFound};
inline constexpr ErrorFactory PermissionDenied{absl::StatusCode::kPermissionDenied};
inline constexpr ErrorFactory ResourceExhausted{absl::StatusCode::kResourceExhausted};
inline constexpr ErrorFactory Unauthenticated{absl::StatusCode::kUnauthenticated};
inline constexpr ErrorFactory Unavailable{absl::StatusCode::kUnavailable};
inline constexpr ErrorFactory Unimplemented{absl::StatusCode::kUnimplemented};
// NOLINTEND(readability-identifier-naming)

// The status's message. Debian's absl::string_view is not std::string_view.
inline std::string_view Message(const absl::Status& status) {
  return {status.message().data(), status.message().size()};
}

// The same error, payloads included, with "context: " before its message. An OK status stays OK.
absl::Status WithContext(const absl::Status& status, std::string_view context);

[[noreturn]] void FailCheck(const char* condition, const char* file, int line);

}  // namespace conclave

// Aborts when an invariant is broken, in every build type. Never use it on input.
#define CONCLAVE_CHECK(condition) \
  ((condition) ? static_cast<void>(0) : ::conclave::FailCheck(#condition, __FILE__, __LINE__))

// Its variable has a name that `expression` will not use, since it would hide the caller's.
#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status conclave_status = (expression); !conclave_status.ok()) \
      return conclave_status;                                               \
  } while (false)

#define CONCLAVE_JOIN_EXPANDED(a, b) a##b
#define CONCLAVE_JOIN(a, b) CONCLAVE_JOIN_EXPANDED(a, b)
#define CONCLAVE_ASSIGN_OR_RETURN(result, target, ...) \
  auto result = (__VA_ARGS__);                         \
  if (!result.ok()) return std::move(result).status(); \
  target = *std::move(result)

// Unwraps an absl::StatusOr into `target`, which may be a declaration, or returns its error.
#define ASSIGN_OR_RETURN(target, ...) \
  CONCLAVE_ASSIGN_OR_RETURN(CONCLAVE_JOIN(result_, __LINE__), target, __VA_ARGS__)
