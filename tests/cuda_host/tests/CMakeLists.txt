# The harness's own tests, and the check for register spills.

conclave_test(cuda_host_runtime SOURCES kernel_test.cc runtime_test.cc
  LIBRARIES conclave_host_kernels ${CMAKE_DL_LIBS})
conclave_test(cuda_host_libraries SOURCES cublas_test.cc nccl_test.cc
  LIBRARIES conclave_cublas_stand_in conclave_nccl_stand_in conclave_cuda_emulator)

conclave_test(cuda_host_fragments SOURCES fragment_test.cc LIBRARIES conclave_host_kernels)
if(CUTE_INCLUDE_DIR)
  list(TRANSFORM CUDAToolkit_INCLUDE_DIRS APPEND /cccl OUTPUT_VARIABLE cccl)
  target_include_directories(cuda_host_fragments_test SYSTEM PRIVATE ${CUTE_INCLUDE_DIR} ${cccl})
endif()
set_tests_properties(cuda_host_fragments PROPERTIES SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")

function(conclave_spill_test name logs)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} "-DLOGS=${logs}"
    "-DARCHITECTURES=${CONCLAVE_CUDA_ARCHITECTURES}"
    -P ${CMAKE_CURRENT_SOURCE_DIR}/check_spills.cmake)
endfunction()

get_target_property(logs conclave_cuda CONCLAVE_PTXAS_LOGS)
conclave_spill_test(cuda_no_spills "${logs}")

set(spilling ${CMAKE_CURRENT_BINARY_DIR}/spilling_kernel.cu.o)
conclave_compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/spilling_kernel.cu ${spilling})
add_custom_target(conclave_spilling_kernel ALL DEPENDS ${spilling})
conclave_spill_test(cuda_spills_are_seen ${spilling}.log)
set_tests_properties(cuda_spills_are_seen PROPERTIES
  PASS_REGULAR_EXPRESSION "spills [0-9]+ bytes in _Z5Spill")

get_property(tests DIRECTORY PROPERTY TESTS)
set_tests_properties(${tests} PROPERTIES LABELS cuda-host)
