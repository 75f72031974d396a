// Calls XGrammar so that no input can make it run on, overflow the stack or throw at the caller.
#pragma once

#include <chrono>
#include <functional>
#include <string>

#include <absl/status/status.h>

namespace conclave::grammar {

std::chrono::nanoseconds ProcessorTimeOfThread();

struct WorkLimit {
  std::chrono::seconds processor_time;
  // Either may be null. The first is asked now and then, and the second hears what XGrammar is
  // about to ignore.
  std::function<bool()> abandoned;
  std::function<void(const std::string&)> on_warning;
};

// Returns kCancelled if the work was abandoned, and kInvalidArgument if it threw or passed a limit.
// After either, the XGrammar objects that it was changing are fit only to be destroyed.
absl::Status RunLimited(const WorkLimit& limit, const std::function<void()>& work);

}  // namespace conclave::grammar
