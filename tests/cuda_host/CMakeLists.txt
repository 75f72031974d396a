# The host harness, which runs the CUDA back end without a GPU. See docs/cuda-testing.md.

find_package(Boost 1.81 REQUIRED COMPONENTS context)

# The stand-ins use AddressSanitizer's interface, but for speed they are not instrumented.
function(conclave_stand_in target)
  add_library(${target} SHARED ${ARGN})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR})
  target_compile_options(${target} PRIVATE -O2 -fno-semantic-interposition)
  target_link_libraries(${target} PUBLIC conclave_cuda_headers fmt::fmt Threads::Threads)
  target_link_options(${target} PUBLIC -fsanitize=address)
  set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY lib)
endfunction()

conclave_stand_in(conclave_cuda_emulator
  block.cc devices.cc grid.cc hangs.cc memory.cc memory_api.cc stream.cc tally.cc violation.cc
  warp.cc work_queue.cc)
target_compile_options(conclave_cuda_emulator PRIVATE -ftls-model=initial-exec)
target_link_libraries(conclave_cuda_emulator PRIVATE Boost::context)

# These have the real libraries' file names, so the product's own dlopen finds them.
conclave_stand_in(conclave_nccl_stand_in
  nccl.cc nccl_group.cc nccl_mesh.cc nccl_proxy.cc nccl_ring.cc)
set_target_properties(conclave_nccl_stand_in PROPERTIES OUTPUT_NAME nccl SOVERSION 2)
conclave_stand_in(conclave_cublas_stand_in cublas_lt.cc)
set_target_properties(conclave_cublas_stand_in PROPERTIES OUTPUT_NAME cublasLt
  SOVERSION ${CUDAToolkit_VERSION_MAJOR})
target_link_libraries(conclave_nccl_stand_in PRIVATE conclave_cuda_emulator)
target_link_libraries(conclave_cublas_stand_in PRIVATE conclave_cuda_emulator)
conclave_stand_in(conclave_hopper_stand_ins
  cutlass_multiply.cc flashinfer_gqa.cc flashinfer_mla.cc flashinfer_prefill.cc)
target_link_libraries(conclave_hopper_stand_ins PRIVATE conclave_cuda_emulator)
# AddressSanitizer calls dlopen on the program's behalf, which ignores a RUNPATH but not an RPATH.
target_link_options(conclave_cuda_emulator INTERFACE LINKER:--disable-new-dtags)

# Linked privately by whatever compiles kernels for the host.
add_library(conclave_host_kernels INTERFACE)
target_compile_options(conclave_host_kernels INTERFACE -iquote${CMAKE_CURRENT_SOURCE_DIR}/shadow
  -g1 -fno-strict-aliasing -Wno-unknown-pragmas
  -fsanitize=address,alignment -fno-sanitize-recover=alignment)
target_link_options(conclave_host_kernels INTERFACE -fsanitize=alignment)
target_link_libraries(conclave_host_kernels INTERFACE conclave_cuda_emulator)
add_dependencies(conclave_host_kernels conclave_nccl_stand_in conclave_cublas_stand_in)

get_target_property(sources conclave_cuda CONCLAVE_SOURCES)
get_target_property(libraries conclave_cuda CONCLAVE_LIBRARIES)
conclave_library(cuda_host SOURCES ${sources}
  PUBLIC ${libraries} conclave_cuda_emulator conclave_hopper_stand_ins
  PRIVATE conclave_host_kernels)
list(FILTER sources INCLUDE REGEX "\\.cu$")
set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX
  COMPILE_OPTIONS "-O1;-include;${CMAKE_CURRENT_SOURCE_DIR}/intrinsics.h")
# Otherwise clang-tidy would check each .cc file twice.
set_target_properties(conclave_cuda PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

add_subdirectory(tests)
