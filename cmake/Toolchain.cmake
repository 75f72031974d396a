# Compiler and linker settings that every target shares.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
# -O3 lengthens the build and gains nothing: the hot loops are vectorised by hand.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

# A contraction that the compiler makes in one variant of a kernel and not in another would make a
# row's result depend on its batch. Kernels ask for fused multiply-adds by name.
add_compile_options(-ffp-contract=off)
# Designated initialisers leave fields at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # GCC 12 reports these inside std::string and std::optional, wrongly.
  add_compile_options(-Wno-restrict -Wno-maybe-uninitialized)
  # Its garbage collector would start at 128 MB, and take a tenth of a batch's time.
  add_compile_options(--param=ggc-min-heapsize=786432)
  # It takes a source file of a unity build for a header.
  add_compile_options(-Wno-subobject-linkage)
endif()
if(CONCLAVE_WERROR)
  add_compile_options(-Werror)
endif()

# __FILE__ then says nothing of where the checkout is.
add_compile_options(-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=)

find_program(CCACHE ccache)
if(CCACHE)
  # With relative paths, checkouts in different folders share their cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR}
    CCACHE_SLOPPINESS=pch_defines,time_macros,include_file_mtime,include_file_ctime ${CCACHE})
endif()
# See BuildId.
add_link_options(-Wl,--build-id)
find_program(MOLD mold)
if(MOLD)
  add_link_options(-fuse-ld=mold)
endif()

# Most of a small file's time goes on its headers, and on templates that its neighbours instantiate
# too. So a target's files are compiled a few at a time, and their private names must differ.
option(CMAKE_UNITY_BUILD "Compile several source files as one" ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)

# conclave_library(NAME [OBJECT] [HEADERS SET] SOURCES ... [PUBLIC ...] [PRIVATE ...]) makes
# conclave_NAME. SET is one of those in PrecompiledHeaders.cmake.
function(conclave_library name)
  cmake_parse_arguments(ARG "OBJECT" "HEADERS" "SOURCES;PUBLIC;PRIVATE" ${ARGN})
  if(ARG_OBJECT)
    add_library(conclave_${name} OBJECT ${ARG_SOURCES})
  else()
    add_library(conclave_${name} STATIC ${ARG_SOURCES})
  endif()
  target_include_directories(conclave_${name} PUBLIC ${PROJECT_SOURCE_DIR})
  target_link_libraries(conclave_${name} PUBLIC ${ARG_PUBLIC} PRIVATE ${ARG_PRIVATE})
  if(ARG_HEADERS)
    conclave_use_headers(conclave_${name} ${ARG_HEADERS})
  endif()
endfunction()
