if(NOT CONCLAVE_HAS_CUDA)
  conclave_library(cuda SOURCES no_cuda.cc PUBLIC conclave_kernels)
  return()
endif()

# tests/cuda_host builds the same sources with the same libraries.
set(sources
  cuda_device.cc device_count.cc fusion.cc multiplier.cc
  attention/attention.cu attention/cache_writing.cu
  exchange/exchange_check.cc exchange/exchange_kernels.cu exchange/nccl_group.cc
  latent/entry_selection.cu latent/hyper_connections.cu latent/latent_attention.cu
  latent/latent_gpu.cc latent/latent_writing.cu
  libraries/cublas.cc libraries/cublas_kernels.cu libraries/float8_experts.cu
  libraries/float8_operands.cu libraries/library_multiplies.cc
  multiply/code_layout.cc multiply/embed.cu multiply/multiply_streamed.cu multiply/multiply_tiled.cu
  rows/experts.cu rows/rowwise.cu
  runtime/allocator.cc runtime/dynamic_library.cc runtime/progress_mark.cu runtime/stream.cc
  runtime/transfers.cc
  sampling/sampling.cu sampling/sampling_gpu.cc sampling/slots.cu)
set(libraries conclave_kernels ${CMAKE_DL_LIBS})

# These round to FP8, for which cards after sm_80 have an instruction.
set_source_files_properties(
  attention/cache_writing.cu latent/latent_writing.cu libraries/float8_operands.cu
  exchange/exchange_kernels.cu
  PROPERTIES CONCLAVE_PTX_FOR_EACH_CARD ON)

conclave_cuda_library(cuda SOURCES ${sources} PUBLIC ${libraries})

# tests/cuda_host has a stand-in for this.
if(CONCLAVE_HAS_CUTLASS)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/cutlass_multiply.cu.o)
  conclave_compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/libraries/cutlass_multiply.cu ${object}
    -isystem ${CUTE_INCLUDE_DIR} -gencode=arch=compute_90a,code=sm_90a)
  target_sources(conclave_cuda PRIVATE ${object})
  set_property(TARGET conclave_cuda APPEND PROPERTY CONCLAVE_PTXAS_LOGS ${object}.log)
else()
  target_sources(conclave_cuda PRIVATE libraries/no_cutlass.cc)
endif()
