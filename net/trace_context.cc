#include "net/trace_context.h"

namespace conclave::net {

std::string_view TraceIdOf(std::string_view traceparent) {
  // The version, the trace, the parent span and the flags.
  constexpr std::string_view kForm = "xx-xxxxxxxxxxxxxxxxxxxxxxxxxxxxxxxx-xxxxxxxxxxxxxxxx-xx";
  constexpr std::string_view kDigits = "0123456789abcdef";
  if (traceparent.size() < kForm.size() || traceparent.starts_with("ff")) return {};
  for (size_t at = 0; at < kForm.size(); ++at) {
    const bool is_digit = kDigits.find(traceparent[at]) != std::string_view::npos;
    if (kForm[at] == '-' ? traceparent[at] != '-' : !is_digit) return {};
  }
  // A later version may add fields.
  const std::string_view rest = traceparent.substr(kForm.size());
  if (!rest.empty() && (traceparent.starts_with("00") || !rest.starts_with('-'))) return {};
  const std::string_view trace = traceparent.substr(3, 32);
  const auto is_zero = [](std::string_view id) { return id.find_first_not_of('0') == id.npos; };
  return is_zero(trace) || is_zero(traceparent.substr(36, 16)) ? std::string_view() : trace;
}

}  // namespace conclave::net
