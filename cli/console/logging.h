#pragma once

#include <string_view>

#include <absl/status/status.h>

namespace conclave::cli {

// Sends the log to standard error as "text" or "json". Call it once, before any thread starts. With
// JSON, whatever else is written there becomes a line of the log.
void SetLogFormat(std::string_view format);
// For a command that prints nothing of its own. Under JSON, the same then goes for standard output,
// where NCCL writes, and which a container's log mixes in.
void LogStandardOutput();
bool LogsJson();

void LogInformation(std::string_view message);
void LogNotice(std::string_view notice);

// Prints the error that ends the program.
void ReportFailure(const absl::Status& error);

}  // namespace conclave::cli
