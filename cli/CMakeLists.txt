# The tests link the same objects with the CUDA host harness.
conclave_library(cli OBJECT HEADERS product
  SOURCES
    # These come first so that only one batch reads CLI11.
    command_line.cc main.cc subcommands.cc
    flags/bench_flags.cc flags/client_flags.cc flags/credentials.cc flags/flag_kinds.cc
    flags/gpu_models.cc flags/json_members.cc
    flags/kv_events_config.cc flags/serving_flags.cc flags/shared_flags.cc
    flags/speculative_config.cc flags/worker_flags.cc
    bench/bench_command.cc bench/conversations.cc bench/http_pool.cc bench/load.cc bench/openai_protocol.cc bench/report.cc
    bench/summary.cc bench/workload.cc
    check/check_command.cc check/check_report.cc check/device_fit.cc
    commands/client_commands.cc commands/engine_settings.cc commands/open_model.cc
    commands/serve_command.cc commands/worker_command.cc
    console/logging.cc console/progress_bar.cc console/stray_output.cc
    process/probe_server.cc process/supervisor.cc process/vitals_board.cc
    switching/combinations.cc switching/config_file.cc switching/flag_catalog.cc
    switching/invocation.cc switching/peer_flags.cc switching/rewrite.cc
  PRIVATE
    CLI11::CLI11 conclave_coordinator conclave_grammar conclave_rpc conclave_worker CURL::libcurl
    OpenSSL::Crypto PkgConfig::YAML_CPP spdlog::spdlog)

add_executable(conclave)
target_link_libraries(conclave PRIVATE conclave_cli conclave_worker conclave_cuda)
set_target_properties(conclave PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
