# The tests link the same objects with the CUDA host harness.
add_library(conclave_cli OBJECT
  bench/bench_command.cc
  bench/http_pool.cc
  bench/load.cc
  bench/openai_protocol.cc
  bench/report.cc
  bench/summary.cc
  bench/workload.cc
  check_command.cc
  check_report.cc
  client_commands.cc
  command_line.cc
  credentials.cc
  device_fit.cc
  engine_settings.cc
  flags.cc
  gpu_models.cc
  logging.cc
  main.cc
  open_model.cc
  probe_server.cc
  progress_bar.cc
  serve_command.cc
  speculative_config.cc
  stray_output.cc
  supervisor.cc
  switching/combinations.cc
  switching/config_file.cc
  switching/flag_catalog.cc
  switching/invocation.cc
  switching/json_text.cc
  switching/peer_flags.cc
  switching/rewrite.cc
  vitals_board.cc
  worker_command.cc)
target_link_libraries(conclave_cli
  PRIVATE CLI11::CLI11 conclave_coordinator conclave_grammar conclave_rpc conclave_worker
          CURL::libcurl OpenSSL::Crypto PkgConfig::YAML_CPP spdlog::spdlog)

add_executable(conclave)
target_link_libraries(conclave PRIVATE conclave_cli conclave_worker conclave_cuda)
set_target_properties(conclave PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# CLI11 is slow to optimise, and runs once. But at -O0 these files' copies of std::string's inline
# functions would be linked in for the whole program, and make all parsing several times slower.
set_source_files_properties(command_line.cc flags.cc PROPERTIES
  COMPILE_OPTIONS -O1
  COMPILE_DEFINITIONS CONCLAVE_VERSION="${PROJECT_VERSION}")
