// W3C Trace Context, which OpenTelemetry's clients and gateways send.
#pragma once

#include <string_view>

namespace conclave::net {

// The 32 hexadecimal digits of the trace in a `traceparent`. Empty if that is malformed.
std::string_view TraceIdOf(std::string_view traceparent);

}  // namespace conclave::net
