# The instruction sets that the CPU kernels are compiled for. Each one more costs build time, and
# the kernels keep vectors in arrays, which SVE forbids. SSSE3 is the baseline on x86.
add_library(conclave_highway INTERFACE)
target_link_libraries(conclave_highway INTERFACE hwy::hwy)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  target_compile_definitions(conclave_highway INTERFACE
    HWY_WANT_SSSE3=1 "HWY_DISABLED_TARGETS=~(HWY_AVX3|HWY_AVX2|HWY_SSSE3)")
else()
  target_compile_definitions(conclave_highway INTERFACE
    "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128)")
endif()

conclave_library(kernels
  SOURCES
    device_watch.cc dry_run.cc dry_sampling.cc fused_operations.cc scratch_stack.cc
    cpu/cpu_device.cc cpu/gates.cc cpu/head_projection.cc cpu/hyper_connections.cc cpu/routing.cc
    cpu/row_operations.cc cpu/sampling.cc cpu/sampling_slots.cc cpu/thread_pool.cc
    cpu/attention/attention.cc cpu/attention/cache_writing.cc cpu/attention/compression.cc
    cpu/attention/entry_selection.cc cpu/attention/key_segments.cc cpu/attention/latent_attention.cc
    cpu/attention/latent_rows.cc
    cpu/multiply/multiply.cc cpu/multiply/packing.cc cpu/multiply/stream_fetch.cc
    cpu/recurrent/convolution.cc cpu/recurrent/delta_rule.cc cpu/recurrent/ngram_lookup.cc
    self_check/attention_cases.cc self_check/compare.cc self_check/gate_cases.cc
    self_check/latent_cases.cc self_check/multiply_cases.cc self_check/probe.cc
    self_check/random_matrix.cc self_check/recurrent_cases.cc self_check/row_cases.cc
    self_check/sampling_cases.cc
  PUBLIC conclave_base
  PRIVATE conclave_highway Threads::Threads)

# Highway compiles each of these several times over, by including it in itself.
set_source_files_properties(
  cpu/hyper_connections.cc cpu/row_operations.cc cpu/sampling.cc cpu/attention/attention.cc
  cpu/attention/entry_selection.cc cpu/attention/latent_attention.cc cpu/multiply/multiply.cc
  cpu/multiply/packing.cc cpu/gates.cc cpu/recurrent/convolution.cc cpu/recurrent/delta_rule.cc
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

add_subdirectory(cuda)
