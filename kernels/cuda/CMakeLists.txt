if(NOT CONCLAVE_HAS_CUDA)
  conclave_library(cuda SOURCES no_cuda.cc PUBLIC conclave_kernels)
  return()
endif()

# tests/cuda_host builds the same sources with the same libraries.
set(sources
  allocator.cc attention.cu cache_writing.cu code_layout.cc cublas.cc cublas_kernels.cu
  cuda_device.cc device_count.cc dynamic_library.cc embed.cu entry_selection.cu exchange_check.cc
  exchange_kernels.cu experts.cu float8_experts.cu float8_operands.cu hyper_connections.cu
  latent_attention.cu latent_gpu.cc latent_writing.cu library_multiplies.cc multiply_streamed.cu
  multiply_tiled.cu nccl_group.cc progress_mark.cu rowwise.cu sampling.cu stream.cc transfers.cc)
set(libraries conclave_kernels ${CMAKE_DL_LIBS})

conclave_cuda_library(cuda SOURCES ${sources} PUBLIC ${libraries})

# tests/cuda_host has a stand-in for this.
if(CONCLAVE_HAS_CUTLASS)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/cutlass_multiply.cu.o)
  conclave_compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/cutlass_multiply.cu ${object}
    -isystem ${CUTE_INCLUDE_DIR} -gencode=arch=compute_90a,code=sm_90a)
  target_sources(conclave_cuda PRIVATE ${object})
  set_property(TARGET conclave_cuda APPEND PROPERTY CONCLAVE_PTXAS_LOGS ${object}.log)
else()
  target_sources(conclave_cuda PRIVATE no_cutlass.cc)
endif()
