# Finds the CUDA toolkit, sets CONCLAVE_HAS_CUDA, and compiles kernels.
#
# nvcc runs as a custom command rather than as a CMake language. CMake 3.25 knows neither C++20 nor
# sm_90a for CUDA, and this way the compilation database lists a kernel only as the host harness
# builds it, which clang-tidy can read.

# In a build folder of release 0.1.0 this is a switch, whose ON means "if found". A value from the
# command line replaces the help text too, so it is never taken for that switch.
get_property(cuda_help CACHE CONCLAVE_CUDA PROPERTY HELPSTRING)
set(cuda_default AUTO)
if(cuda_help STREQUAL "Build the CUDA back end if the toolkit is installed")
  if(NOT CONCLAVE_CUDA)
    set(cuda_default OFF)
  endif()
  unset(CONCLAVE_CUDA CACHE)
endif()
set(CONCLAVE_CUDA ${cuda_default} CACHE STRING
  "Build the CUDA back end: AUTO (if the toolkit is found), ON (or fail) or OFF")
set_property(CACHE CONCLAVE_CUDA PROPERTY STRINGS AUTO ON OFF)
if(NOT CONCLAVE_CUDA MATCHES "^(AUTO|ON|OFF)$")
  message(FATAL_ERROR "CONCLAVE_CUDA is '${CONCLAVE_CUDA}', and must be AUTO, ON or OFF")
endif()
set(CONCLAVE_CUDA_ARCHITECTURES native CACHE STRING
  "GPUs to compile for: native, all, or a list such as 80;90a. Other cards run sm_80's PTX.")

set(CONCLAVE_HAS_CUDA OFF)
if(CONCLAVE_CUDA STREQUAL "OFF")
  return()
endif()

find_package(CUDAToolkit 12.9 QUIET)
set(cuda_missing "")
if(CUDAToolkit_FOUND)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT NCCL_INCLUDE_DIR)
    list(APPEND cuda_missing "nccl.h (NCCL_INCLUDE_DIR)")
  endif()
  find_path(CUBLASLT_INCLUDE_DIR cublasLt.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
  if(NOT CUBLASLT_INCLUDE_DIR)
    list(APPEND cuda_missing "cublasLt.h (CUBLASLT_INCLUDE_DIR)")
  endif()
elseif(NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(cuda_missing "nvcc 12.9 or later (CUDAToolkit_ROOT)")
elseif(CUDAToolkit_VERSION VERSION_LESS 12.9)
  set(cuda_missing "nvcc 12.9 or later (${CUDAToolkit_NVCC_EXECUTABLE} is ${CUDAToolkit_VERSION})")
else()
  set(cuda_missing "cuda_runtime.h and libcudart (beside ${CUDAToolkit_NVCC_EXECUTABLE})")
endif()
if(cuda_missing)
  list(JOIN cuda_missing ", " cuda_missing)
  if(CONCLAVE_CUDA STREQUAL "ON")
    message(FATAL_ERROR "CONCLAVE_CUDA is ON, but this is missing: ${cuda_missing}. Install it, "
      "or set CONCLAVE_CUDA to AUTO or OFF to build for CPUs only.")
  elseif(CUDAToolkit_NVCC_EXECUTABLE)
    message(WARNING "Building for CPUs only. CUDA needs: ${cuda_missing}")
  else()
    message(STATUS "Building for CPUs only. CUDA needs: ${cuda_missing}")
  endif()
  return()
endif()
set(CONCLAVE_HAS_CUDA ON)

if(CONCLAVE_CUDA_ARCHITECTURES STREQUAL "all")
  set(CONCLAVE_CUDA_ARCHITECTURES 80 90a 100 120)
elseif(CONCLAVE_CUDA_ARCHITECTURES STREQUAL "native")
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
    OUTPUT_VARIABLE capabilities ERROR_QUIET TIMEOUT 60)
  string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${capabilities}")
  if(NOT capabilities)
    # A machine without cards builds for others, and those are most often Hopper.
    set(capabilities 9.0)
  endif()
  list(FILTER capabilities INCLUDE REGEX "^(8|9|10|12)\\.")
  list(TRANSFORM capabilities REPLACE "\\.[0-9]$" 0)
  list(TRANSFORM capabilities REPLACE "^90$" 90a)
  list(REMOVE_DUPLICATES capabilities)
  set(CONCLAVE_CUDA_ARCHITECTURES ${capabilities})
endif()
message(STATUS "Building with CUDA ${CUDAToolkit_VERSION} for ${CONCLAVE_CUDA_ARCHITECTURES}")

# Only the headers: NCCL and cuBLASLt are loaded at run time.
add_library(conclave_cuda_headers INTERFACE)
target_include_directories(conclave_cuda_headers SYSTEM INTERFACE
  ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR} ${CUBLASLT_INCLUDE_DIR})

# scripts/lib/install.sh fetches CUTLASS's headers, which include CuTe's, and names the same release.
find_path(CUTE_INCLUDE_DIR cute/tensor.hpp
  HINTS $ENV{XDG_CACHE_HOME}/conclave/cutlass $ENV{HOME}/.cache/conclave/cutlass
  PATH_SUFFIXES cutlass_library/source/include)
set(cutlass_version "")
if(EXISTS ${CUTE_INCLUDE_DIR}/cutlass/version.h)
  file(STRINGS ${CUTE_INCLUDE_DIR}/cutlass/version.h cutlass_version REGEX "define CUTLASS_M")
endif()
if(cutlass_version MATCHES "MAJOR 4;.*MINOR 2$" AND "90a" IN_LIST CONCLAVE_CUDA_ARCHITECTURES)
  set(CONCLAVE_HAS_CUTLASS ON)
  file(GLOB cutlass_license ${CUTE_INCLUDE_DIR}/../LICENSE.txt
    ${CUTE_INCLUDE_DIR}/../../../nvidia_cutlass-*/licenses/LICENSE.txt)
  install(FILES ${cutlass_license} DESTINATION share/doc/conclave/third-party/cutlass-4.2)
elseif(CONCLAVE_CUDA STREQUAL "ON" AND "90a" IN_LIST CONCLAVE_CUDA_ARCHITECTURES)
  message(FATAL_ERROR "CONCLAVE_CUDA is ON, but this is missing: CUTLASS 4.2 (CUTE_INCLUDE_DIR), "
    "for the experts' grouped GEMM on sm_90a. scripts/build fetches it, and AUTO does without it.")
else()
  set(CONCLAVE_HAS_CUTLASS OFF)
  message(STATUS "Building without the experts' grouped GEMM, which needs CUTLASS 4.2 and sm_90a")
endif()

# It also fetches FlashInfer's, which build on them.
find_path(FLASHINFER_INCLUDE_DIR flashinfer/attention/hopper/prefill_sm90.cuh
  HINTS $ENV{XDG_CACHE_HOME}/conclave/flashinfer-0.7.8 $ENV{HOME}/.cache/conclave/flashinfer-0.7.8
  PATH_SUFFIXES flashinfer/data/include)
if(FLASHINFER_INCLUDE_DIR AND CONCLAVE_HAS_CUTLASS)
  set(CONCLAVE_HAS_FLASHINFER ON)
  set(licenses ${FLASHINFER_INCLUDE_DIR}/../../../flashinfer_python-*/licenses)
  file(GLOB flashinfer_licenses ${licenses}/LICENSE ${licenses}/NOTICE)
  install(FILES ${flashinfer_licenses} DESTINATION share/doc/conclave/third-party/flashinfer-0.7)
elseif(CONCLAVE_CUDA STREQUAL "ON" AND CONCLAVE_HAS_CUTLASS)
  message(FATAL_ERROR "CONCLAVE_CUDA is ON, but this is missing: FlashInfer 0.7 "
    "(FLASHINFER_INCLUDE_DIR), for attention on sm_90a. scripts/build fetches it, and AUTO does "
    "without it.")
else()
  set(CONCLAVE_HAS_FLASHINFER OFF)
  message(STATUS "Building without FlashInfer 0.7, which also needs CUTLASS and sm_90a")
endif()

# conclave_gencode_flags(SOURCE) sets gencode_flags. Making PTX takes most of nvcc's time, so all
# cards' code comes from sm_80's, unless the source has the property CONCLAVE_PTX_FOR_EACH_CARD.
function(conclave_gencode_flags source)
  get_source_file_property(for_each_card ${source} CONCLAVE_PTX_FOR_EACH_CARD)
  set(gencode_flags "")
  set(from_common_ptx compute_80)
  foreach(architecture IN LISTS CONCLAVE_CUDA_ARCHITECTURES)
    if(for_each_card AND NOT architecture STREQUAL "80")
      list(APPEND gencode_flags -gencode=arch=compute_${architecture},code=sm_${architecture})
    else()
      # A suffix asks for instructions that only this card has.
      string(REGEX REPLACE "[af]$" "" architecture ${architecture})
      string(APPEND from_common_ptx ,sm_${architecture})
    endif()
  endforeach()
  list(APPEND gencode_flags "-gencode=arch=compute_80,code=[${from_common_ptx}]")
  return(PROPAGATE gencode_flags)
endfunction()

# conclave_compile_kernels(SOURCE OBJECT [FLAG...]) also keeps ptxas's report, as OBJECT.log.
# Flags replace the usual ones for rounding and architectures.
function(conclave_compile_kernels source object)
  # --fmad=false is nvcc's -ffp-contract=off.
  set(flags -std=c++20 -O2 -DNDEBUG --fmad=false --expt-relaxed-constexpr -Xptxas=-v
    -ccbin ${CMAKE_CXX_COMPILER} -Xcompiler=-fPIC -Xcompiler=-ffp-contract=off
    -I${PROJECT_SOURCE_DIR})
  # fmt 9 turns constexpr off for nvcc, and then does not compile as C++20.
  list(APPEND flags -DFMT_USE_CONSTEXPR=1)
  if(CONCLAVE_WERROR)
    list(APPEND flags -Werror=all-warnings)
  endif()
  if(ARGN)
    list(REMOVE_ITEM flags --fmad=false)
    list(APPEND flags ${ARGN})
  else()
    conclave_gencode_flags(${source})
    list(APPEND flags ${gencode_flags})
  endif()

  file(RELATIVE_PATH name ${PROJECT_SOURCE_DIR} ${source})
  add_custom_command(OUTPUT ${object} BYPRODUCTS ${object}.log
    COMMAND sh ${PROJECT_SOURCE_DIR}/cmake/keep_log.sh ${object}.log
      ${CMAKE_CXX_COMPILER_LAUNCHER} ${CUDAToolkit_NVCC_EXECUTABLE} ${flags}
      -MD -MF ${object}.d -c ${source} -o ${object}
    DEPENDS ${source} DEPFILE ${object}.d
    COMMENT "Building CUDA object ${name}" VERBATIM)
endfunction()

# conclave_cuda_library(NAME SOURCES ... [PUBLIC ...]) makes conclave_NAME from .cu and .cc files.
# Its properties CONCLAVE_SOURCES, CONCLAVE_LIBRARIES and CONCLAVE_PTXAS_LOGS are for the tests.
function(conclave_cuda_library name)
  cmake_parse_arguments(ARG "" "" "SOURCES;PUBLIC" ${ARGN})
  list(TRANSFORM ARG_SOURCES PREPEND ${CMAKE_CURRENT_SOURCE_DIR}/)
  set(inputs "")
  set(logs "")
  foreach(source IN LISTS ARG_SOURCES)
    if(source MATCHES "([^/]+\\.cu)$")
      set(object ${CMAKE_CURRENT_BINARY_DIR}/${CMAKE_MATCH_1}.o)
      conclave_compile_kernels(${source} ${object})
      list(APPEND inputs ${object})
      list(APPEND logs ${object}.log)
    else()
      list(APPEND inputs ${source})
    endif()
  endforeach()
  conclave_library(${name} SOURCES ${inputs}
    PUBLIC ${ARG_PUBLIC} conclave_cuda_headers PRIVATE CUDA::cudart_static)
  set_target_properties(conclave_${name} PROPERTIES LINKER_LANGUAGE CXX
    CONCLAVE_SOURCES "${ARG_SOURCES}" CONCLAVE_LIBRARIES "${ARG_PUBLIC}"
    CONCLAVE_PTXAS_LOGS "${logs}")
endfunction()
