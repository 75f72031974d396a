cmake_minimum_required(VERSION 3.25)
# The one source of the version. tests/packaging/test_release.py holds every copy to it.
project(conclave VERSION 0.1.0 LANGUAGES C CXX)

option(CONCLAVE_TESTS "Build the tests and benchmarks" ON)
option(CONCLAVE_WERROR "Treat compiler warnings as errors" OFF)

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)
include(cmake/PrecompiledHeaders.cmake)
include(cmake/Cuda.cmake)
include(cmake/XGrammar.cmake)

add_subdirectory(base)
add_subdirectory(checkpoint)
add_subdirectory(cli)
add_subdirectory(coordinator)
add_subdirectory(frontend)
add_subdirectory(grammar)
add_subdirectory(kernels)
add_subdirectory(model)
add_subdirectory(net)
add_subdirectory(proto)
add_subdirectory(text)
add_subdirectory(worker)

# These spend their time in libraries and system calls, or run once, and -O1 compiles them in two
# thirds of the time. At -O0 their copies of std::string's inline functions would be linked in for
# the whole program, and make all parsing several times slower.
foreach(name cli coordinator frontend grammar model net proto rpc vllm_rpc)
  target_compile_options(conclave_${name} PRIVATE $<$<CONFIG:Release>:-O1>)
endforeach()

include(cmake/Install.cmake)

if(CONCLAVE_TESTS)
  enable_testing()
  add_subdirectory(bench)
  add_subdirectory(tests)
endif()
