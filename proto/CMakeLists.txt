# Generates the messages (conclave_proto) and, apart from them because gRPC's headers are slow to
# compile, the services (conclave_rpc). Headers are included as "conclave/v1/inference.pb.h".

set(generated ${CMAKE_CURRENT_BINARY_DIR}/generated)
file(MAKE_DIRECTORY ${generated})

# conclave_protoc(STEM...) sets message_sources and service_sources.
function(conclave_protoc)
  list(TRANSFORM ARGN APPEND .proto OUTPUT_VARIABLE protos)
  list(TRANSFORM ARGN PREPEND ${generated}/ OUTPUT_VARIABLE stems)
  list(TRANSFORM stems APPEND .pb.cc OUTPUT_VARIABLE message_sources)
  list(TRANSFORM stems APPEND .pb.h OUTPUT_VARIABLE message_headers)
  list(TRANSFORM stems APPEND .grpc.pb.cc OUTPUT_VARIABLE service_sources)
  list(TRANSFORM stems APPEND .grpc.pb.h OUTPUT_VARIABLE service_headers)
  add_custom_command(
    OUTPUT ${message_sources} ${message_headers} ${service_sources} ${service_headers}
    COMMAND protobuf::protoc --proto_path=. --cpp_out=${generated} --grpc_out=${generated}
            --plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin> ${protos}
    DEPENDS ${protos}
    WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR}
    VERBATIM)
  # Each has private names that the others have too.
  set_source_files_properties(${message_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  set_property(DIRECTORY APPEND PROPERTY generated_headers ${message_headers})
  return(PROPAGATE message_sources service_sources)
endfunction()

conclave_protoc(conclave/v1/inference conclave/control/control grpc/health/v1/health)
conclave_library(proto SOURCES ${message_sources} PUBLIC protobuf::libprotobuf)
target_include_directories(conclave_proto SYSTEM PUBLIC ${generated})

conclave_library(rpc SOURCES ${service_sources} PUBLIC conclave_proto gRPC::grpc++)

# vLLM's protocol, which only the coordinator's translation includes.
conclave_protoc(vllm/engine)
conclave_library(vllm_rpc SOURCES ${message_sources} ${service_sources}
  PUBLIC conclave_proto gRPC::grpc++)

# For tools that read the sources without building them.
get_property(headers DIRECTORY PROPERTY generated_headers)
add_custom_target(conclave_generated DEPENDS ${headers})
