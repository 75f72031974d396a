conclave_library(base
  SOURCES file.cc json.cc json_text.cc log_context.cc memory_budget.cc printable.cc status.cc task_queue.cc tiered_queue.cc
  PUBLIC absl::status absl::statusor fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE absl::cord PkgConfig::UTF8PROC Threads::Threads)
