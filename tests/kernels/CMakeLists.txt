# The tests that every device must pass. Each program adds its DevicesUnderTest.
add_library(device_suite OBJECT
  attender.cc attention_test.cc device_fixture.cc latent_attention_test.cc latent_entry_test.cc
  latent_fixture.cc latent_reference.cc latent_row_test.cc multiply_test.cc reference.cc row_test.cc
  sampling_test.cc slots_test.cc)
target_link_libraries(device_suite PUBLIC conclave_kernels GTest::gtest)

conclave_test(kernels
  SOURCES cpu_devices.cc rounded_multiply_test.cc scratch_stack_test.cc self_check_test.cc
          stream_fetch_test.cc thread_pool_test.cc
  LIBRARIES device_suite conclave_highway)

if(NOT CONCLAVE_HAS_CUDA)
  return()
endif()

add_library(cuda_suite OBJECT
  cuda_activations_test.cc cuda_fusion_test.cc cuda_library_attention_test.cc
  cuda_library_multiply_test.cc
  cuda_device_test.cc cuda_devices.cc cuda_latent_test.cc cuda_limits_test.cc cuda_multiply_test.cc)
target_link_libraries(cuda_suite PUBLIC conclave_kernels conclave_cuda_headers GTest::gtest)

# It skips its tests on a host without a GPU.
conclave_test(kernels_cuda LIBRARIES device_suite cuda_suite conclave_cuda)
conclave_test(kernels_cuda_host
  SOURCES cuda_hosts_test.cc
  LIBRARIES device_suite cuda_suite conclave_cuda_host)
target_link_options(kernels_cuda_host_test PRIVATE
  LINKER:--wrap=cudaGetDeviceProperties,--wrap=dlopen,--wrap=dlsym)
set_tests_properties(kernels_cuda_host PROPERTIES LABELS cuda-host)

if(CONCLAVE_HAS_FLASHINFER)
  conclave_test(schedules SOURCES gqa_schedule_test.cc mla_schedule_test.cc
    LIBRARIES conclave_cuda_host)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(schedules_test SYSTEM PRIVATE ${FLASHINFER_INCLUDE_DIR} ${cccl})
  set_tests_properties(schedules PROPERTIES LABELS cuda-host)
endif()
