#include "net/rpc/refusals.h"

#include <utility>

#include "net/rpc/header_fields.h"
#include "net/rpc/http2_frames.h"

namespace conclave::net {

void Refusals::Refuse(uint32_t stream, absl::Status status, bool input_over) {
  waiting_.push_back({std::move(status), stream, input_over});
}

void Refusals::Reset(uint32_t stream) { waiting_.push_back({absl::OkStatus(), stream, false}); }

void Refusals::Tell(std::string& out) {
  for (; !waiting_.empty() && out.size() < 2 * http2::kUsualFrameBytes; waiting_.pop_front()) {
    const auto& [status, stream, input_over] = waiting_.front();
    if (status.ok()) {
      http2::AppendReset(stream, http2::ErrorCode::kEnhanceYourCalm, out);
      continue;
    }
    const http2::Fields trailers = {{":status", "200"},
                                    {"content-type", "application/grpc"},
                                    {"grpc-status", std::to_string(status.raw_code())},
                                    {"grpc-message", std::string(status.message())}};
    http2::AppendHeaderBlock(stream, http2::Encode(trailers), /*ends_stream=*/true, out);
    if (!input_over) http2::AppendReset(stream, http2::ErrorCode::kNone, out);
  }
}

}  // namespace conclave::net
