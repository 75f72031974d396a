conclave_test(checkpoint
  SOURCES
    config_test.cc draft_checkpoint.cc files_test.cc manifest_test.cc stray_parts_test.cc
    converter_test.cc integer_layouts.cc quantization_test.cc
  LIBRARIES conclave_checkpoint conclave_proto rapidcheck)
set_tests_properties(checkpoint PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1 max_success=200")

add_executable(checkpoint_probe probe.cc)
target_link_libraries(checkpoint_probe PRIVATE conclave_checkpoint)

add_executable(format_probe format_probe.cc)
target_link_libraries(format_probe PRIVATE conclave_checkpoint)
