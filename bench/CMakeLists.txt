find_package(benchmark CONFIG REQUIRED)

add_executable(grammar_cost grammar_cost.cc)
target_link_libraries(grammar_cost PRIVATE conclave_grammar conclave_proto conclave_text)

add_executable(step_bench step_bench.cc)
target_link_libraries(step_bench PRIVATE conclave_worker conclave_cuda benchmark::benchmark_main)

add_executable(kernel_bench kernel_bench.cc)
if(NOT CONCLAVE_HAS_CUDA)
  target_link_libraries(kernel_bench PRIVATE conclave_kernels benchmark::benchmark_main)
  return()
endif()

add_library(gpu_cases OBJECT gpu_cases.cc gpu_kernel_bench.cc gpu_workbench.cc)
target_link_libraries(gpu_cases PUBLIC conclave_kernels conclave_cuda_headers benchmark::benchmark)
add_library(rank_bench OBJECT rank/made_up_context.cc rank/made_up_peers.cc rank/rank_bench.cc)
target_link_libraries(rank_bench PRIVATE absl::strings conclave_worker spdlog::spdlog)
target_link_libraries(kernel_bench PRIVATE gpu_cases rank_bench conclave_worker conclave_cuda)

# The GPU's cases alone, to be rehearsed in the host harness.
add_executable(kernel_bench_host)
target_link_libraries(kernel_bench_host PRIVATE
  gpu_cases rank_bench conclave_worker conclave_cuda_host)
add_test(NAME kernel_bench_host COMMAND kernel_bench_host --tiny)
set_tests_properties(kernel_bench_host PROPERTIES LABELS cuda-host TIMEOUT 600)

add_executable(step_waits step_waits.cc)
target_link_libraries(step_waits PRIVATE conclave_worker conclave_cuda_host)
foreach(call EventQuery EventRecord GraphLaunch MemcpyAsync StreamBeginCapture StreamQuery)
  target_link_options(step_waits PRIVATE LINKER:--wrap=cuda${call})
endforeach()
