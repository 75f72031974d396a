if(NOT CONCLAVE_HAS_CUDA)
  conclave_library(cuda SOURCES no_cuda.cc PUBLIC conclave_kernels)
  return()
endif()

# tests/cuda_host builds the same sources with the same libraries.
set(sources
  cuda_device.cc device_count.cc fusion.cc latent_gpu.cc library_prefill.cc multiplier.cc
  attention/attention.cu attention/cache_writing.cu
  exchange/exchange_check.cc exchange/exchange_kernels.cu exchange/nccl_group.cc
  latent/entry_selection.cu latent/hyper_connections.cu latent/latent_attention.cu
  latent/latent_writing.cu
  libraries/cublas.cc libraries/cublas_kernels.cu libraries/dense_operands.cu
  libraries/gqa_planner.cu libraries/library_decode.cc libraries/library_experts.cu
  libraries/library_multiplies.cc libraries/mla_planner.cu libraries/staged_rows.cu
  libraries/widened_weights.cu
  multiply/code_layout.cc multiply/embed.cu multiply/multiply_streamed.cu multiply/multiply_tiled.cu
  recurrent/delta_rule.cu recurrent/recent_tokens.cu recurrent/recurrent_gpu.cc
  rows/experts.cu rows/gates.cu rows/gates_gpu.cc rows/rowwise.cu
  runtime/allocator.cc runtime/byte_copies.cu runtime/dynamic_library.cc runtime/progress_mark.cu
  runtime/stream.cc runtime/transfers.cc
  sampling/sampling.cu sampling/sampling_gpu.cc sampling/slots.cu
  trial/attention_jobs.cc trial/trial.cc trial/trial_jobs.cc)
set(libraries conclave_kernels ${CMAKE_DL_LIBS})

# These round to FP8, for which cards after sm_80 have an instruction.
set_source_files_properties(
  attention/cache_writing.cu latent/latent_writing.cu libraries/staged_rows.cu
  libraries/widened_weights.cu exchange/exchange_kernels.cu
  PROPERTIES CONCLAVE_PTX_FOR_EACH_CARD ON)

conclave_cuda_library(cuda SOURCES ${sources} PUBLIC ${libraries})

# tests/cuda_host has stand-ins for these.
function(add_hopper_kernels name)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu.o)
  conclave_compile_kernels(${CMAKE_CURRENT_SOURCE_DIR}/libraries/${name}.cu ${object}
    ${ARGN} -isystem ${CUTE_INCLUDE_DIR} -gencode=arch=compute_90a,code=sm_90a)
  target_sources(conclave_cuda PRIVATE ${object})
  set_property(TARGET conclave_cuda APPEND PROPERTY CONCLAVE_PTXAS_LOGS ${object}.log)
endfunction()

if(CONCLAVE_HAS_CUTLASS)
  add_hopper_kernels(cutlass_multiply)
else()
  target_sources(conclave_cuda PRIVATE libraries/no_cutlass.cc)
endif()
if(CONCLAVE_HAS_FLASHINFER)
  # It needs a later CCCL than the toolkit's, and brings its own. Only -I comes before nvcc's.
  set(cccl ${FLASHINFER_INCLUDE_DIR}/../cccl)
  # It includes this and uses none of it. The real one needs cuRAND, which a toolkit may lack.
  file(CONFIGURE OUTPUT unused/cutlass/util/reference/device/tensor_fill.h CONTENT "")
  foreach(name flashinfer_gqa flashinfer_mla flashinfer_prefill)
    add_hopper_kernels(${name} -I${cccl}/libcudacxx/include -I${cccl}/cub -I${cccl}/thrust
      -I${CMAKE_CURRENT_BINARY_DIR}/unused -isystem ${FLASHINFER_INCLUDE_DIR}
      -isystem ${CUTE_INCLUDE_DIR}/../tools/util/include)
  endforeach()
else()
  target_sources(conclave_cuda PRIVATE libraries/no_flashinfer.cc)
endif()
