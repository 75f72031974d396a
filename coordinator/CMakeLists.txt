conclave_library(coordinator
  SOURCES
    acceptor.cc
    bearer.cc
    chat/arrangement.cc
    chat/chat_format.cc
    chat/render_chat.cc
    chat/stand_in.cc
    cluster/group.cc
    cluster/keeper.cc
    cluster/membership.cc
    cluster/placement.cc
    cluster/roster.cc
    coordinator.cc
    core.cc
    detour.cc
    event_loop.cc
    field_error.cc
    http/bodies.cc
    http/chat_fields.cc
    http/completion_response.cc
    http/completion_writer.cc
    http/constraint_fields.cc
    http/cors.cc
    http/http_server.cc
    http/json_writer.cc
    http/logprobs.cc
    http/openai_request.cc
    http/request_reader.cc
    http/routes.cc
    http/thinking_fields.cc
    http/unimplemented_fields.cc
    json_field.cc
    metrics/cluster_metrics.cc
    metrics/request_metrics.cc
    random.cc
    requests/call_table.cc
    requests/generation.cc
    requests/prepare.cc
    requests/reply_form.cc
    requests/request_table.cc
    requests/router.cc
    requests/sampling.cc
    requests/suspicion.cc
    requests/tokenizing.cc
    rpc/call_screen.cc
    rpc/client_services.cc
    rpc/header_fields.cc
    rpc/http2_frames.cc
    rpc/refusals.cc
    rpc/relay.cc
    rpc/rpc_server.cc
    rpc/vllm_messages.cc
    rpc/vllm_service.cc
    rpc/worker_service.cc
    sampling_defaults.cc
    served_model.cc
    transport.cc
    vocabulary.cc
    work_queue.cc
  PUBLIC
    absl::flat_hash_map absl::flat_hash_set conclave_base conclave_checkpoint conclave_proto conclave_text
  PRIVATE
    absl::cord absl::hash absl::strings absl::time Boost::headers conclave_grammar conclave_rpc
    conclave_vllm_rpc CURL::libcurl gRPC::grpc++_reflection OpenSSL::Crypto OpenSSL::SSL PkgConfig::NGHTTP2
    prometheus-cpp::core spdlog::spdlog Threads::Threads)
set_source_files_properties(http/routes.cc rpc/vllm_messages.cc PROPERTIES
  COMPILE_DEFINITIONS CONCLAVE_VERSION="${PROJECT_VERSION}")
