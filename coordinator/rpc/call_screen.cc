#include "coordinator/rpc/call_screen.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "coordinator/client_limits.h"

namespace conclave {
namespace {

using http2::Fields;
using http2::FrameHeader;
using http2::FrameType;
using Kind = Verdict::Kind;

constexpr int kMaxBlockFrames = 32;
constexpr size_t kMaxStrangerCalls = 64;
// So that a probe that connects anew is answered while other strangers use up the port's allowance.
constexpr int kFreeStrangerCalls = 2;
// On a port that is open to all, for a connection's unfinished requests, and its resets at once.
constexpr int kMaxUnprovenCalls = 16384;
constexpr std::chrono::milliseconds kResetPeriod{1};
// Of the messages of an open call.
constexpr size_t kMaxOpenCallBytes = 4096;
// Deflate can make a message a thousand times as large.
constexpr size_t kMaxCompressedOpenCallBytes = 256;

// A stranger may spend this many units at once, and gets one back in each period. A frame costs
// one, and more if it is large.
constexpr int kAllowanceUnits = 2048;
constexpr std::chrono::milliseconds kUnitPeriod{4};
constexpr size_t kUnitsOfACall = 8;
constexpr size_t kParsedBytesInAUnit = 1 << 10;
constexpr size_t kSkippedBytesInAUnit = 64 << 10;

absl::Status TooMuchMetadata() {
  return ResourceExhausted("a call's metadata is over {}", PrintableBytes(kMaxHeaderBytes));
}

bool IsPartOfBlock(const FrameHeader& header) {
  return header.type == FrameType::kHeaders || header.type == FrameType::kContinuation;
}

// gRPC has aborted on odd values of well-known fields, so it gets none that a stranger wrote.
Fields PlainFields(std::string_view path) {
  return {{":method", "POST"},        {":scheme", "http"}, {":path", std::string(path)},
          {":authority", "conclave"}, {"te", "trailers"},  {"content-type", "application/grpc"}};
}

// gRPC must act on the very values that were judged.
void DropRepeatsOfJudged(Fields& fields) {
  std::set<std::string> seen;
  Fields kept;
  for (http2::Field& field : fields) {
    const bool judged = field.name == ":path" || field.name == "authorization";
    if (!judged || seen.insert(field.name).second) kept.push_back(std::move(field));
  }
  fields = std::move(kept);
}

}  // namespace

CallScreen::CallScreen(const PortRules& rules, Allowance& new_calls, std::string peer, Time now)
    : rules_(rules),
      new_calls_(new_calls),
      peer_(std::move(peer)),
      traffic_(kAllowanceUnits, kUnitPeriod),
      resets_(kMaxUnprovenCalls, kResetPeriod),
      last_admitted_(now),
      frame_started_(now) {}

absl::Status CallScreen::FromCaller(std::string_view bytes, Time now, std::string& out) {
  if (!preface_left_.empty()) {
    const std::string_view start = bytes.substr(0, preface_left_.size());
    if (!preface_left_.starts_with(start)) return InvalidArgument("this is not HTTP/2");
    preface_left_.remove_prefix(start.size());
    bytes.remove_prefix(start.size());
    if (preface_left_.empty()) out += http2::kPreface;
  }
  while (!bytes.empty()) {
    if (caller_frames_.between_frames() && block_frames_ == 0) frame_started_ = now;
    if (const auto piece = caller_frames_.Next(bytes)) RETURN_IF_ERROR(Take(*piece, now, out));
  }
  return absl::OkStatus();
}

absl::Status CallScreen::Take(const Piece& piece, Time now, std::string& out) {
  if (piece.first) RETURN_IF_ERROR(BeginFrame(piece.header, now));
  if (piece.header.type == FrameType::kData) {
    PassData(piece, out);
    return absl::OkStatus();
  }
  payload_ += piece.payload;
  if (!piece.last) return absl::OkStatus();
  const std::string payload = std::move(payload_);
  payload_.clear();
  return EndFrame(piece.header, payload, now, out);
}

absl::Status CallScreen::BeginFrame(const FrameHeader& header, Time now) {
  const bool continues = header.type == FrameType::kContinuation;
  if (continues != (block_frames_ > 0) || (continues && header.stream != block_header_.stream)) {
    return InvalidArgument("a header's frames are out of order");
  }
  if (header.type == FrameType::kData) return Charge(1 + header.length / kSkippedBytesInAUnit, now);
  if (IsPartOfBlock(header)) {
    if (!continues) block_header_ = header;
    if (++block_frames_ > kMaxBlockFrames) return ResourceExhausted("a header has too many frames");
    if (block_.size() + header.length > kMaxHeaderBytes) return TooMuchMetadata();
  } else if (header.length > http2::kUsualFrameBytes) {
    return InvalidArgument("a frame is too large");
  }
  return Charge(1 + header.length / kParsedBytesInAUnit, now);
}

void CallScreen::PassData(const Piece& piece, std::string& out) {
  const FrameHeader& header = piece.header;
  if (piece.first) {
    if (const auto found = calls_.find(header.stream); found != calls_.end()) {
      Call& call = found->second;
      if (header.length > call.bytes_left) EndInput(header.stream, out);
      call.bytes_left -= std::min(call.bytes_left, header.length);
      call.input_over |= header.Has(http2::kEndStream);
      if (trusted_ && call.input_over) calls_.erase(found);
    }
    http2::AppendHeader(header, out);
  }
  out += piece.payload;
  passing_data_ = !piece.last;
  if (piece.last && !after_data_.empty()) out += std::exchange(after_data_, {});
}

absl::Status CallScreen::EndFrame(const FrameHeader& header, std::string_view payload, Time now,
                                  std::string& out) {
  switch (header.type) {
    case FrameType::kHeaders: {
      const std::optional<std::string_view> fragment = http2::FragmentOf(header, payload);
      if (!fragment) return InvalidArgument("a header's padding is longer than its frame");
      payload = *fragment;
      [[fallthrough]];
    }
    case FrameType::kContinuation:
      block_ += payload;
      return header.Has(http2::kEndHeaders) ? EndHeaderBlock(now, out) : absl::OkStatus();
    case FrameType::kReset:
      if (rules_.open_to_all && !resets_.Spend(1, now))
        return ResourceExhausted("too many calls were cancelled");
      calls_.erase(header.stream);
      [[fallthrough]];
    case FrameType::kSettings:
    case FrameType::kPing:
    case FrameType::kGoAway:
    case FrameType::kWindowUpdate:
      http2::AppendHeader(header, out);
      out += payload;
      return absl::OkStatus();
    default:
      return absl::OkStatus();  // gRPC has no use for it
  }
}

absl::Status CallScreen::EndHeaderBlock(Time now, std::string& out) {
  const std::string block = std::move(block_);
  block_.clear();
  absl::StatusOr<Fields> fields = decoder_.Decode(block, kMaxHeaderBytes);
  if (absl::IsResourceExhausted(fields.status())) return TooMuchMetadata();
  RETURN_IF_ERROR(fields.status());
  block_frames_ = 0;
  RETURN_IF_ERROR(Charge(kUnitsOfACall + http2::SizeOf(*fields) / kParsedBytesInAUnit, now));
  if (block_header_.stream % 2 == 0) return InvalidArgument("a caller's streams have odd numbers");
  // gRPC's callers send no trailers.
  if (block_header_.stream <= last_stream_) return InvalidArgument("a call has a second header");
  last_stream_ = block_header_.stream;
  return OpenCall(block_header_, *std::move(fields), now, out);
}

absl::Status CallScreen::OpenCall(const FrameHeader& header, Fields fields, Time now,
                                  std::string& out) {
  const std::string_view path = http2::ValueOf(fields, ":path");
  Call call{.verdict = rules_.judge({path, http2::ValueOf(fields, "authorization"), peer_}),
            .started = now,
            .input_over = header.Has(http2::kEndStream)};
  const Kind kind = call.verdict.kind;
  if (kind == Kind::kTrusted) {
    trusted_ = true;
    DropRepeatsOfJudged(fields);
  } else if (kind == Kind::kOpen) {
    last_admitted_ = now;
    const std::string encoding(http2::ValueOf(fields, "grpc-encoding"));
    const bool compressed = encoding == "gzip" || encoding == "deflate";
    call.bytes_left = compressed ? kMaxCompressedOpenCallBytes : kMaxOpenCallBytes;
    fields = PlainFields(path);
    if (compressed) fields.push_back({"grpc-encoding", encoding});
  } else {
    call.input_over = true;
    fields = PlainFields(kind == Kind::kRefused ? kRefusedPath : kUnknownPath);
  }
  RETURN_IF_ERROR(CountCall(now));
  http2::AppendHeaderBlock(header.stream, http2::Encode(fields), call.input_over, out);
  const bool endless = kind == Kind::kTrusted && call.verdict.endless;
  if (!trusted_ || !(endless || call.input_over)) calls_.emplace(header.stream, call);
  return absl::OkStatus();
}

absl::Status CallScreen::CountCall(Time now) {
  if (trusted_) {
    if (!rules_.open_to_all || calls_.size() < kMaxUnprovenCalls) return absl::OkStatus();
    return ResourceExhausted("over {} requests are unfinished", kMaxUnprovenCalls);
  }
  if (calls_.size() >= kMaxStrangerCalls) {
    return ResourceExhausted("over {} calls without credentials are open", kMaxStrangerCalls);
  }
  if (calls_made_ < kFreeStrangerCalls) {
    ++calls_made_;
  } else if (!new_calls_.Spend(1, now)) {
    return ResourceExhausted("the port gets too many calls without credentials");
  }
  return absl::OkStatus();
}

// gRPC then fails the call if its message is not whole, and tells the caller.
void CallScreen::EndInput(uint32_t stream, std::string& out) {
  if (std::exchange(calls_.at(stream).input_over, true)) return;
  http2::AppendHeader({.type = FrameType::kData, .flags = http2::kEndStream, .stream = stream},
                      passing_data_ ? after_data_ : out);
}

// A gateway's connection carries many clients' calls, and must not be closed for one of them.
absl::Status CallScreen::Charge(size_t units, Time now) {
  if (trusted_ || traffic_.Spend(units, now)) return absl::OkStatus();
  return ResourceExhausted("too much was sent without credentials");
}

absl::Status CallScreen::CheckDeadlines(Time now, std::string& out) {
  const bool unfinished = !caller_frames_.between_frames() || block_frames_ > 0;
  if (unfinished && now - frame_started_ > rules_.timeout) {
    return absl::DeadlineExceededError("a frame was left unfinished");
  }
  if (!trusted_) return CheckStranger(now);
  for (const auto& [stream, call] : calls_) {
    if (now - call.started > rules_.timeout) EndInput(stream, out);
  }
  std::erase_if(calls_, [](const auto& entry) { return entry.second.input_over; });
  return absl::OkStatus();
}

absl::Status CallScreen::CheckStranger(Time now) const {
  bool watching = false;
  for (const auto& [stream, call] : calls_) {
    if (call.verdict.endless && call.input_over) {
      watching = true;
    } else if (now - call.started > rules_.timeout) {
      return absl::DeadlineExceededError("a call without credentials was left unfinished");
    }
  }
  if (watching || now - last_admitted_ <= rules_.stranger_timeout) return absl::OkStatus();
  return absl::DeadlineExceededError("no call was admitted in time");
}

void CallScreen::FromServer(std::string_view bytes) {
  while (const auto piece = server_frames_.Next(bytes)) {
    const FrameHeader& header = piece->header;
    server_can_be_interrupted_ = !IsPartOfBlock(header) || header.Has(http2::kEndHeaders);
    const bool trailers = header.type == FrameType::kHeaders && header.Has(http2::kEndStream);
    if (trailers || header.type == FrameType::kReset) calls_.erase(header.stream);
  }
}

std::string CallScreen::Farewell(const absl::Status& error) const {
  std::string frames;
  if (!server_can_be_interrupted_ || !server_frames_.between_frames()) return frames;
  http2::ErrorCode code = http2::ErrorCode::kProtocol;
  if (absl::IsDeadlineExceeded(error)) code = http2::ErrorCode::kNone;
  if (absl::IsResourceExhausted(error)) code = http2::ErrorCode::kEnhanceYourCalm;
  // Without a status of its own, the call at fault would be tried again.
  const uint32_t at_fault = block_frames_ > 0 ? block_header_.stream : 0;
  if (at_fault != 0) http2::AppendReset(at_fault, code, frames);
  http2::AppendGoAway(std::max(last_stream_, at_fault), code, Message(error), frames);
  return frames;
}

}  // namespace conclave
