#include "base/status.h"

#include <cstdio>
#include <cstdlib>

namespace conclave {

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  absl::Status wider(status.code(), fmt::format("{}: {}", context, Message(status)));
  status.ForEachPayload([&](auto name, const auto& payload) { wider.SetPayload(name, payload); });
  return wider;
}

void FailCheck(const char* condition, const char* file, int line) {
  fmt::print(stderr, "{}:{}: broken invariant: {}\n", file, line, condition);
  std::abort();
}

}  // namespace conclave
