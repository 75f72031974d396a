conclave_library(net HEADERS product
  SOURCES
    acceptor.cc bearer.cc detour.cc event_loop.cc trace_context.cc transport.cc uploads.cc
    http/cors.cc http/http_server.cc http/request_reader.cc http/response_head.cc
    rpc/call_outcomes.cc rpc/call_screen.cc rpc/header_fields.cc rpc/http2_frames.cc
    rpc/message_meter.cc rpc/refusals.cc rpc/relay.cc rpc/rpc_server.cc
  PUBLIC conclave_base conclave_proto
  PRIVATE
    absl::flat_hash_map absl::flat_hash_set absl::strings absl::time Boost::headers conclave_rpc
    CURL::libcurl OpenSSL::SSL PkgConfig::NGHTTP2 spdlog::spdlog Threads::Threads ZLIB::ZLIB)
