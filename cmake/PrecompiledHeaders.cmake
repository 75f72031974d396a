# Other projects' headers, compiled once for all the targets that use them. None of our code is here,
# so that no change to it compiles everything again.

# conclave_headers(SET HEADERS ... LIBRARIES ...) takes the directory's compiler flags, which the
# targets that use the set must have too.
function(conclave_headers set)
  cmake_parse_arguments(ARG "" "" "HEADERS;LIBRARIES" ${ARGN})
  file(CONFIGURE OUTPUT ${set}_headers.cc CONTENT "")
  add_library(${set}_headers STATIC EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/${set}_headers.cc)
  target_link_libraries(${set}_headers PUBLIC ${ARG_LIBRARIES})
  # Some libraries ask for this, and it defines a macro that the headers read.
  target_compile_options(${set}_headers PUBLIC -pthread)
  target_precompile_headers(${set}_headers PRIVATE ${ARG_HEADERS})
endfunction()

function(conclave_use_headers target set)
  target_link_libraries(${target} PRIVATE ${set}_headers)
  target_precompile_headers(${target} REUSE_FROM ${set}_headers)
endfunction()

set(common_headers
  <algorithm> <chrono> <condition_variable> <filesystem> <functional> <map> <memory> <mutex>
  <optional> <random> <ranges> <set> <span> <string> <thread> <variant> <vector>
  <absl/container/flat_hash_map.h> <absl/container/flat_hash_set.h> <absl/status/statusor.h>
  <nlohmann/json.hpp> ${CMAKE_CURRENT_LIST_DIR}/fmt_instances.h)
set(common_libraries
  absl::flat_hash_map absl::flat_hash_set absl::statusor fmt::fmt nlohmann_json::nlohmann_json)
conclave_headers(product
  HEADERS ${common_headers} <google/protobuf/map_entry.h> <google/protobuf/map_field_inl.h>
    <google/protobuf/message.h> <spdlog/spdlog.h>
  LIBRARIES ${common_libraries} protobuf::libprotobuf spdlog::spdlog)
