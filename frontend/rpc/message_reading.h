#pragma once

#include <absl/status/status.h>
#include <google/protobuf/message.h>
#include <grpcpp/support/byte_buffer.h>

namespace conclave::frontend {

// Parses a client's message, once a scan of its bytes has shown that it is within kMaxRequestItems
// and that the thread's request has room for it. A message can take a hundred times its size.
absl::Status ReadMessage(grpc::ByteBuffer& bytes, google::protobuf::Message& message);

}  // namespace conclave::frontend
