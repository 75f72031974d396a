find_package(GTest CONFIG REQUIRED)
find_package(rapidcheck CONFIG REQUIRED)

# Test code takes far longer to optimise than to run.
add_compile_options(-O0)
conclave_headers(test HEADERS ${common_headers} <gtest/gtest.h>
  LIBRARIES ${common_libraries} GTest::gtest)

# conclave_test(NAME SOURCES ... LIBRARIES ...) makes the program NAME_test and one CTest entry.
function(conclave_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;LIBRARIES" ${ARGN})
  add_executable(${name}_test ${ARG_SOURCES})
  target_link_libraries(${name}_test PRIVATE ${ARG_LIBRARIES} GTest::gtest_main)
  # The host harness has flags of its own.
  if(ARG_SOURCES AND NOT ARG_LIBRARIES MATCHES "_host|_emulator")
    conclave_use_headers(${name}_test test)
  endif()
  add_test(NAME ${name} COMMAND ${name}_test)
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()

add_subdirectory(base)
add_subdirectory(checkpoint)
add_subdirectory(cluster)
if(CONCLAVE_HAS_CUDA)
  add_subdirectory(cuda_host)
  add_subdirectory(gpu)
endif()
add_subdirectory(coordinator)
add_subdirectory(frontend)
add_subdirectory(fuzz)
add_subdirectory(grammar)
add_subdirectory(kernels)
add_subdirectory(net)
add_subdirectory(parsers)
add_subdirectory(text)
add_subdirectory(worker)
