# The worker's GPU path, run in the host harness.

conclave_test(nccl_exchange SOURCES nccl_exchange_test.cc
  LIBRARIES conclave_worker conclave_cuda_host)
add_executable(exchange_probe exchange_probe.cc)
target_link_libraries(exchange_probe PRIVATE
  conclave_worker conclave_cuda_host conclave_nccl_stand_in GTest::gtest)
add_executable(layer_probe layer_probe.cc)
target_link_libraries(layer_probe PRIVATE conclave_worker conclave_cuda_host GTest::gtest)
add_executable(empty_blocks_probe empty_blocks_probe.cc)
target_link_libraries(empty_blocks_probe PRIVATE conclave_base conclave_host_kernels)
target_compile_options(empty_blocks_probe PRIVATE
  -O1 -include ${PROJECT_SOURCE_DIR}/tests/cuda_host/intrinsics.h)

add_executable(conclave_emulated)
target_link_libraries(conclave_emulated PRIVATE conclave_cli conclave_worker conclave_cuda_host)

# The same with a fault, which parity must notice: merging loses every split after the second. A long
# test builds it.
set(finish kernels/cuda/attention/attention_finish.h)
file(READ ${PROJECT_SOURCE_DIR}/${finish} source)
string(REPLACE "if (first + index < plan.splits)" "if (first + index < std::min(plan.splits, 2))"
  source "${source}")
file(CONFIGURE OUTPUT planted/${finish} CONTENT "${source}" @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${finish})
set(attention ${PROJECT_SOURCE_DIR}/kernels/cuda/attention/attention.cu)
add_executable(conclave_losing_splits EXCLUDE_FROM_ALL ${attention})
set_source_files_properties(${attention} PROPERTIES LANGUAGE CXX COMPILE_OPTIONS
  "-O1;-iquote${CMAKE_CURRENT_BINARY_DIR}/planted;-include;${PROJECT_SOURCE_DIR}/tests/cuda_host/intrinsics.h")
target_link_libraries(conclave_losing_splits PRIVATE
  conclave_cli conclave_worker conclave_cuda_host conclave_host_kernels)
set_target_properties(conclave_losing_splits PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

# scripts/test puts a Python with the tests' packages on PATH.
add_test(NAME gpu_serving
  COMMAND ${CMAKE_COMMAND} -E env CONCLAVE_BUILD=${PROJECT_BINARY_DIR} python -m pytest tests/gpu
  WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})
set_tests_properties(nccl_exchange gpu_serving PROPERTIES LABELS cuda-host TIMEOUT 1800)
