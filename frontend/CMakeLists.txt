conclave_library(frontend HEADERS product
  SOURCES
    front_end.cc
    api/field_error.cc api/json_field.cc api/random.cc
    chat/arrangement.cc chat/call_history.cc chat/chat_format.cc chat/chat_size.cc
    chat/chat_slices.cc chat/stand_in.cc
    events/event_publisher.cc
    http/bodies.cc http/chat_fields.cc http/completion_response.cc http/completion_writer.cc
    http/constraint_fields.cc http/generation_fields.cc http/item_writer.cc http/json_writer.cc
    http/logprobs.cc http/messages_request.cc http/messages_writer.cc http/openai_request.cc
    http/responses_request.cc http/responses_tools.cc http/responses_writer.cc http/routes.cc
    http/thinking_fields.cc http/unimplemented_fields.cc
    metrics/activity_log.cc metrics/request_metrics.cc metrics/response_metrics.cc
    metrics/tier_metrics.cc metrics/vllm_buckets.cc
    requests/cache_directory.cc requests/call_table.cc requests/choice_memory.cc requests/generation.cc
    requests/overflow_screen.cc requests/prepare.cc requests/render_chat.cc requests/rendering.cc
    requests/reply_form.cc
    requests/request_table.cc requests/router.cc requests/sampling.cc requests/sampling_defaults.cc
    requests/served_model.cc requests/suspicion.cc requests/token_limits.cc requests/tokenizing.cc
    requests/vocabulary.cc
    rpc/client_services.cc rpc/message_reading.cc rpc/vllm_messages.cc rpc/vllm_service.cc
  PUBLIC absl::flat_hash_map absl::flat_hash_set conclave_checkpoint conclave_net conclave_text
  PRIVATE
    absl::cord absl::hash absl::strings absl::time conclave_grammar conclave_rpc conclave_vllm_rpc
    Boost::headers gRPC::grpc++_reflection PkgConfig::ZEROMQ prometheus-cpp::core spdlog::spdlog)
