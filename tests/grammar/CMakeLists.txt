conclave_test(grammar
  SOURCES child_process_test.cc grammar_test.cc tables_test.cc token_rules_test.cc
  LIBRARIES conclave_worker conclave_cuda PkgConfig::RE2 xgrammar)

add_executable(grammar_probe grammar_probe.cc)
target_link_libraries(grammar_probe PRIVATE conclave_grammar conclave_proto conclave_text)
