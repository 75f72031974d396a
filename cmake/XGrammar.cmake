# Finds XGrammar's sources, which no distribution packages, and makes the target xgrammar of them.
# scripts/lib/install.sh fetches them, and names the same version.

set(xgrammar_release xgrammar-0.2.8)
set(CONCLAVE_XGRAMMAR_DIR "" CACHE PATH
  "The unpacked ${xgrammar_release}.tar.gz, if it is not where scripts/build puts it")

if(CONCLAVE_XGRAMMAR_DIR)
  set(xgrammar_dir ${CONCLAVE_XGRAMMAR_DIR})
elseif(NOT "$ENV{XDG_CACHE_HOME}" STREQUAL "")
  set(xgrammar_dir $ENV{XDG_CACHE_HOME}/conclave/${xgrammar_release})
else()
  set(xgrammar_dir $ENV{HOME}/.cache/conclave/${xgrammar_release})
endif()
if(NOT EXISTS ${xgrammar_dir}/include/xgrammar/xgrammar.h)
  message(FATAL_ERROR "XGrammar's sources are not in ${xgrammar_dir}. Run scripts/build, or unpack "
    "${xgrammar_release}.tar.gz and name its folder with -DCONCLAVE_XGRAMMAR_DIR.")
endif()

# The patched copies are found before the originals.
include(${CMAKE_CURRENT_LIST_DIR}/Patch.cmake)
set(patched ${PROJECT_BINARY_DIR}/xgrammar-patched)
conclave_patch(${CMAKE_CURRENT_LIST_DIR}/xgrammar.patch ${xgrammar_dir} ${patched})

add_library(xgrammar STATIC
  ${PROJECT_SOURCE_DIR}/grammar/tables/xgrammar_tables.cpp
  ${PROJECT_SOURCE_DIR}/grammar/xgrammar/xgrammar_lark.cpp
  ${PROJECT_SOURCE_DIR}/grammar/xgrammar/xgrammar_unity.cpp)
# It calls back.
target_link_libraries(xgrammar INTERFACE $<LINK_ONLY:conclave_grammar>)
target_include_directories(xgrammar PRIVATE ${PROJECT_SOURCE_DIR} ${patched}/cpp)
target_include_directories(xgrammar SYSTEM
  PUBLIC ${xgrammar_dir}/include ${xgrammar_dir}/3rdparty/dlpack/include
  PRIVATE ${xgrammar_dir}/cpp ${xgrammar_dir}/3rdparty/picojson)
target_compile_definitions(xgrammar PRIVATE XGRAMMAR_LOG_CUSTOMIZE=1)
target_compile_options(xgrammar PRIVATE -O1 -w)
set_target_properties(xgrammar PROPERTIES CXX_STANDARD 17 UNITY_BUILD OFF)

# picojson's licence is the comment that opens its header.
file(READ ${xgrammar_dir}/3rdparty/picojson/picojson.h picojson)
string(FIND "${picojson}" "#pragma once" licence_length)
string(SUBSTRING "${picojson}" 0 ${licence_length} picojson)
file(WRITE ${PROJECT_BINARY_DIR}/picojson.copyright "${picojson}")

set(notices share/doc/conclave/third-party)
install(FILES ${xgrammar_dir}/LICENSE ${xgrammar_dir}/NOTICE
  DESTINATION ${notices}/${xgrammar_release})
install(FILES ${xgrammar_dir}/3rdparty/dlpack/LICENSE
  DESTINATION ${notices}/${xgrammar_release} RENAME dlpack.copyright)
install(FILES ${PROJECT_BINARY_DIR}/picojson.copyright DESTINATION ${notices}/${xgrammar_release})
