#include "net/rpc/http2_frames.h"

namespace conclave::net::http2 {
namespace {

constexpr size_t kHeaderBytes = 9;

void AppendNumber(size_t value, int bytes, std::string& out) {
  while (bytes-- > 0) out += static_cast<char>(value >> (8 * bytes));
}

uint32_t NumberIn(std::string_view bytes) {
  uint32_t value = 0;
  for (const char byte : bytes) value = value << 8 | static_cast<uint8_t>(byte);
  return value;
}

std::string_view Take(std::string_view& bytes, size_t most) {
  const std::string_view taken = bytes.substr(0, most);
  bytes.remove_prefix(taken.size());
  return taken;
}

FrameHeader ParseHeader(std::string_view bytes) {
  return {.length = NumberIn(bytes.substr(0, 3)),
          .type = static_cast<FrameType>(bytes[3]),
          .flags = static_cast<uint8_t>(bytes[4]),
          .stream = NumberIn(bytes.substr(5)) & 0x7fffffff};
}

}  // namespace

void AppendHeader(const FrameHeader& header, std::string& out) {
  AppendNumber(header.length, 3, out);
  out += static_cast<char>(header.type);
  out += static_cast<char>(header.flags);
  AppendNumber(header.stream, 4, out);
}

void AppendHeaderBlock(uint32_t stream, std::string_view block, bool ends_stream,
                       std::string& out) {
  FrameHeader header{.type = FrameType::kHeaders, .stream = stream};
  if (ends_stream) header.flags = kEndStream;
  do {
    const std::string_view fragment = Take(block, kUsualFrameBytes);
    header.length = fragment.size();
    if (block.empty()) header.flags |= kEndHeaders;
    AppendHeader(header, out);
    out += fragment;
    header = {.type = FrameType::kContinuation, .stream = stream};
  } while (!block.empty());
}

void AppendReset(uint32_t stream, ErrorCode code, std::string& out) {
  AppendHeader({.length = 4, .type = FrameType::kReset, .stream = stream}, out);
  AppendNumber(static_cast<uint32_t>(code), 4, out);
}

void AppendGoAway(uint32_t last_stream, ErrorCode code, std::string_view reason, std::string& out) {
  AppendHeader({.length = 8 + reason.size(), .type = FrameType::kGoAway}, out);
  AppendNumber(last_stream, 4, out);
  AppendNumber(static_cast<uint32_t>(code), 4, out);
  out += reason;
}

std::optional<std::string_view> FragmentOf(const FrameHeader& header, std::string_view payload) {
  const size_t before = (header.Has(kPadded) ? 1 : 0) + (header.Has(kPriority) ? 5 : 0);
  const size_t after = header.Has(kPadded) ? NumberIn(payload.substr(0, 1)) : 0;
  if (before + after > payload.size()) return std::nullopt;
  return payload.substr(before, payload.size() - before - after);
}

std::optional<FrameSplitter::Piece> FrameSplitter::Next(std::string_view& bytes) {
  if (bytes.empty()) return std::nullopt;
  const bool first = remaining_ == 0;
  if (first) {
    header_bytes_ += Take(bytes, kHeaderBytes - header_bytes_.size());
    if (header_bytes_.size() < kHeaderBytes) return std::nullopt;
    header_ = ParseHeader(header_bytes_);
    header_bytes_.clear();
    remaining_ = header_.length;
  }
  const std::string_view payload = Take(bytes, remaining_);
  remaining_ -= payload.size();
  return Piece{header_, payload, first, remaining_ == 0};
}

}  // namespace conclave::net::http2
