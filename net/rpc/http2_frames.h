// HTTP/2's frames, as RFC 9113 defines them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace conclave::net::http2 {

inline constexpr std::string_view kPreface = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
// The payload that every peer must accept.
inline constexpr size_t kUsualFrameBytes = 16384;

enum class FrameType : uint8_t {
  kData = 0,
  kHeaders = 1,
  kReset = 3,
  kSettings = 4,
  kPing = 6,
  kGoAway = 7,
  kWindowUpdate = 8,
  kContinuation = 9
};

inline constexpr uint8_t kAck = 1;
inline constexpr uint8_t kEndStream = 1;
inline constexpr uint8_t kEndHeaders = 4;
inline constexpr uint8_t kPadded = 8;
inline constexpr uint8_t kPriority = 32;

enum class ErrorCode : uint32_t { kNone = 0, kProtocol = 1, kEnhanceYourCalm = 11 };

struct FrameHeader {
  size_t length = 0;
  FrameType type = FrameType::kData;
  uint8_t flags = 0;
  uint32_t stream = 0;

  bool Has(uint8_t flag) const { return (flags & flag) != 0; }
};

void AppendHeader(const FrameHeader& header, std::string& out);
// A HEADERS frame, and as many CONTINUATION frames as the block needs.
void AppendHeaderBlock(uint32_t stream, std::string_view block, bool ends_stream, std::string& out);
void AppendReset(uint32_t stream, ErrorCode code, std::string& out);
void AppendGoAway(uint32_t last_stream, ErrorCode code, std::string_view reason, std::string& out);

// The payload of a HEADERS frame without its padding and priority. Empty if those do not fit in it.
std::optional<std::string_view> FragmentOf(const FrameHeader& header, std::string_view payload);

// Cuts a stream of bytes at the frames' edges, and holds no payload.
class FrameSplitter {
 public:
  struct Piece {
    FrameHeader header;
    std::string_view payload;
    bool first;
    bool last;
  };

  // Takes the next piece of a frame off `bytes`. Empty once they are used up.
  std::optional<Piece> Next(std::string_view& bytes);
  bool between_frames() const { return header_bytes_.empty() && remaining_ == 0; }

 private:
  std::string header_bytes_;  // of a header that is not yet whole
  FrameHeader header_;
  size_t remaining_ = 0;
};

}  // namespace conclave::net::http2
