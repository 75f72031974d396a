conclave_library(base HEADERS product
  SOURCES
    block_hash.cc digest.cc file.cc findings.cc json.cc json_text.cc log_context.cc memory_budget.cc
    printable.cc spawn.cc status.cc task_queue.cc tiered_queue.cc unicode.cc version.cc
  PUBLIC absl::status absl::statusor fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE absl::cord OpenSSL::Crypto PkgConfig::UTF8PROC Threads::Threads)
set_source_files_properties(version.cc PROPERTIES
  COMPILE_DEFINITIONS CONCLAVE_VERSION="${PROJECT_VERSION}")
