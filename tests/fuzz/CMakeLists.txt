# Under scripts/fuzz these are libFuzzer programs. Otherwise they replay their seeds, as tests.
option(CONCLAVE_FUZZ "Link the fuzz targets with libFuzzer" OFF)

add_library(fuzz_replay OBJECT replay.cc)
target_link_libraries(fuzz_replay PRIVATE conclave_base)

function(conclave_fuzzer name library)
  add_executable(${name}_fuzzer ${name}_fuzzer.cc ${ARGN})
  target_link_libraries(${name}_fuzzer PRIVATE ${library})
  if(CONCLAVE_FUZZ)
    target_link_options(${name}_fuzzer PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(${name}_fuzzer PRIVATE fuzz_replay)
    add_test(NAME ${name}_seeds COMMAND ${name}_fuzzer ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  endif()
endfunction()

conclave_fuzzer(config conclave_checkpoint ../checkpoint/draft_checkpoint.cc)
conclave_fuzzer(index conclave_checkpoint)
conclave_fuzzer(reply "absl::strings;conclave_text")
conclave_fuzzer(safetensors conclave_checkpoint)
conclave_fuzzer(template conclave_text)
conclave_fuzzer(tokenizer conclave_text)
