conclave_test(parsers
  SOURCES
    forced_call_test.cc harmony_test.cc json_stream_test.cc listed_calls_test.cc
    output_format_test.cc output_parser_test.cc tool_set_test.cc
  LIBRARIES absl::strings conclave_grammar conclave_proto conclave_text rapidcheck)
