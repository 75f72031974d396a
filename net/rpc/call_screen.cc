#include "net/rpc/call_screen.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/printable.h"
#include "base/status.h"
#include "net/client_limits.h"

namespace conclave::net {
namespace {

using http2::Fields;
using http2::FrameHeader;
using http2::FrameType;
using Kind = Verdict::Kind;

// On a trusted connection, a header of up to this size fails only its own call.
constexpr size_t kMaxSkippedHeaderBytes = 1 << 20;
constexpr int kMaxLargeHeaders = 64;
constexpr int kMaxBlockFrames = 128;
constexpr size_t kMaxStrangerCalls = 64;
// So that a probe or a worker that connects anew is answered while others use up the port's limits.
constexpr int kFreeCalls = 2;
constexpr size_t kMaxFreeCallLoad = CallLoad::kBytesOfACall + 4096;
// One connection may have half, which is more calls than --max-queued-requests lets wait by
// default.
constexpr size_t kMaxPortLoad = 640 << 20;
// gRPC queues its acknowledgements without limit. Real callers wait for each.
constexpr int kMaxOwedAcks = 256;
// More than one read can bring.
constexpr size_t kMaxUntoldRefusals = 8192;
// Of the messages of an open call.
constexpr size_t kMaxOpenCallBytes = 4096;
// Deflate can make a message a thousand times as large.
constexpr size_t kMaxCompressedOpenCallBytes = 256;
// gRPC parses the messages of reflection itself.
constexpr size_t kMaxReflectionBytes = 16 << 10;

// A stranger may spend this many units at once, and gets one back in each period. A frame costs
// one, and more if it is large.
constexpr int kAllowanceUnits = 8192;
constexpr std::chrono::milliseconds kUnitPeriod{1};
constexpr size_t kParsedBytesInAUnit = 1 << 10;
constexpr size_t kSkippedBytesInAUnit = 8 << 10;

// Copies of a status share its message, so a flood of refusals takes little memory.
absl::Status TooMuchMetadata() {
  static const absl::Status status =
      ResourceExhausted("a call's metadata is over {}", PrintableBytes(kMaxHeaderBytes));
  return status;
}

absl::Status TooManyCalls() {
  static const absl::Status status =
      ResourceExhausted("the port has too many calls without credentials");
  return status;
}

absl::Status NoSuchMethod() {
  static const absl::Status status = absl::UnimplementedError(kNoSuchMethod);
  return status;
}

bool IsPingOrSettings(const FrameHeader& header) {
  return header.type == FrameType::kPing || header.type == FrameType::kSettings;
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

CallScreen::CallScreen(const PortRules& rules, PortLoad& port, std::string peer, Time now,
                       OnCrowdedOut on_crowded_out)
    : rules_(rules),
      port_(port),
      peer_(std::move(peer)),
      on_crowded_out_(std::move(on_crowded_out)),
      traffic_(kAllowanceUnits, kUnitPeriod),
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
    RETURN_IF_ERROR(BeginPartOfBlock(header));
  } else if (header.length > http2::kUsualFrameBytes) {
    return InvalidArgument("a frame is too large");
  }
  return Charge(1 + header.length / kParsedBytesInAUnit, now);
}

absl::Status CallScreen::BeginPartOfBlock(const FrameHeader& header) {
  if (header.type == FrameType::kHeaders) block_header_ = header;
  if (++block_frames_ > kMaxBlockFrames) return ResourceExhausted("a header has too many frames");
  const size_t bytes = block_.size() + header.length;
  if (bytes <= kMaxHeaderBytes) return absl::OkStatus();
  if (bytes > max_header_bytes()) return TooMuchMetadata();
  if (!std::exchange(block_is_large_, true) && ++port_.large_headers > kMaxLargeHeaders) {
    return TooMuchMetadata();
  }
  return absl::OkStatus();
}

size_t CallScreen::max_header_bytes() const {
  return trusted_ ? kMaxSkippedHeaderBytes : kMaxHeaderBytes;
}

// Each piece is a frame of its own, so that a call can be ended before any of them.
void CallScreen::PassData(const Piece& piece, std::string& out) {
  FrameHeader header = piece.header;
  if (!piece.last) header.flags &= ~http2::kEndStream;
  if (const auto found = calls_.find(header.stream); found != calls_.end()) {
    Call& call = found->second;
    if (piece.first) {
      if (header.length > call.bytes_left) EndInput(header.stream, out);
      call.bytes_left -= std::min(call.bytes_left, header.length);
    }
    const absl::Status refusal = Measure(call, piece);
    call.input_over |= header.Has(http2::kEndStream);
    if (!refusal.ok()) Refuse(header.stream, refusal, out);
  }
  if (piece.payload.empty() && !piece.last) return;
  header.length = piece.payload.size();
  http2::AppendHeader(header, out);
  out += piece.payload;
}

absl::Status CallScreen::Measure(Call& call, const Piece& piece) {
  if (!call.meter || call.input_over) return absl::OkStatus();
  RETURN_IF_ERROR(call.meter->Take(piece.payload));
  const size_t bytes = call.meter->arriving_bytes();
  if (bytes == 0) {
    call.upload.reset();
    return absl::OkStatus();
  }
  if (!call.upload) {
    call.upload = std::make_unique<Upload>(port_.uploads,
                                           std::bind_front(on_crowded_out_, piece.header.stream));
  }
  // Only the message tells a gRPC client that a retry is of no use.
  const absl::Status room = call.upload->GrowTo(CallLoad::kBytesOfACall + bytes);
  return room.ok() ? room : absl::ResourceExhaustedError(room.message());
}

absl::Status CallScreen::EndFrame(const FrameHeader& header, std::string_view payload, Time now,
                                  std::string& out) {
  if (IsPingOrSettings(header) && !header.Has(http2::kAck) && ++owed_acks_ > kMaxOwedAcks) {
    return ResourceExhausted("too many pings and settings await an answer");
  }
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
      outcomes_.OnCallerLeft(header.stream, now);
      Forget(header.stream);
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
  absl::StatusOr<Fields> fields = decoder_.Decode(block_, max_header_bytes());
  DropBlock();
  if (absl::IsResourceExhausted(fields.status())) return TooMuchMetadata();
  RETURN_IF_ERROR(fields.status());
  block_frames_ = 0;
  RETURN_IF_ERROR(Charge(http2::SizeOf(*fields) / kParsedBytesInAUnit, now));
  if (block_header_.stream % 2 == 0) return InvalidArgument("a caller's streams have odd numbers");
  // gRPC's callers send no trailers.
  if (block_header_.stream <= last_stream_) return InvalidArgument("a call has a second header");
  last_stream_ = block_header_.stream;
  outcomes_.Begin(last_stream_, *fields, now);
  absl::Status refusal = OpenCall(block_header_, *std::move(fields), now, out);
  if (refusal.ok()) return refusal;
  outcomes_.End(last_stream_, refusal.code());
  if (refusals_.size() >= kMaxUntoldRefusals) return ResourceExhausted("replies are left unread");
  refusals_.Refuse(last_stream_, std::move(refusal), block_header_.Has(http2::kEndStream));
  return absl::OkStatus();
}

void CallScreen::DropBlock() {
  std::string().swap(block_);
  if (std::exchange(block_is_large_, false)) --port_.large_headers;
}

// An error is for this call alone.
absl::Status CallScreen::OpenCall(const FrameHeader& header, Fields fields, Time now,
                                  std::string& out) {
  if (http2::SizeOf(fields) > kMaxHeaderBytes) return TooMuchMetadata();
  const std::string_view path = http2::ValueOf(fields, ":path");
  Call call{.verdict = rules_.judge({path, http2::ValueOf(fields, "authorization"), peer_}),
            .started = now,
            .input_over = header.Has(http2::kEndStream)};
  const Kind kind = call.verdict.kind;
  if (kind == Kind::kRefused) return rules_.refusal;
  if (kind == Kind::kUnknown) return NoSuchMethod();
  if (kind == Kind::kTrusted) {
    trusted_ = true;
    DropRepeatsOfJudged(fields);
    if (port_.uploads) {
      const bool reflects = call.verdict.endless;
      call.meter = std::make_unique<MessageMeter>(
          reflects ? SizeLimit{kMaxReflectionBytes} : port_.uploads->largest_request(),
          /*takes_many=*/reflects);
    }
  } else {
    const std::string encoding(http2::ValueOf(fields, "grpc-encoding"));
    const bool compressed = encoding == "gzip" || encoding == "deflate";
    call.bytes_left = compressed ? kMaxCompressedOpenCallBytes : kMaxOpenCallBytes;
    fields = PlainFields(path);
    if (compressed) fields.push_back({"grpc-encoding", encoding});
  }
  if (kind == Kind::kOpen || rules_.open_to_all) {
    call.load = CallLoad::kBytesOfACall + 2 * http2::SizeOf(fields);
    RETURN_IF_ERROR(Admit(call));
    if (call.verdict.takes_thread) thread_calls_.push_back(header.stream);
  }
  last_admitted_ = now;
  http2::AppendHeaderBlock(header.stream, http2::Encode(fields), call.input_over, out);
  calls_.emplace(header.stream, std::move(call));
  return absl::OkStatus();
}

// A connection may take no more of the port's load than it leaves for the others.
absl::Status CallScreen::Admit(const Call& call) {
  if (calls_made_ < kFreeCalls && call.load <= kMaxFreeCallLoad) {
    ++calls_made_;
  } else if (port_.calls.bytes() + load_.bytes() + call.load > kMaxPortLoad ||
             stranger_calls() >= kMaxStrangerCalls ||
             (!trusted_ && !port_.new_stranger_calls.Spend(1, call.started))) {
    return TooManyCalls();
  }
  load_.Open(call.load);
  port_.calls.Open(call.load);
  return absl::OkStatus();
}

void CallScreen::Forget(uint32_t stream) {
  const auto entry = calls_.extract(stream);
  if (entry.empty()) return;
  const Call& call = entry.mapped();
  load_.End(call.load, call.replied);
  port_.calls.End(call.load, call.replied);
}

void CallScreen::Evict(uint32_t stream, std::string& out) {
  Forget(stream);
  outcomes_.End(stream, absl::StatusCode::kResourceExhausted);
  http2::AppendReset(stream, http2::ErrorCode::kEnhanceYourCalm, out);
  refusals_.Reset(stream);
}

void CallScreen::Refuse(uint32_t stream, const absl::Status& why, std::string& out) {
  const Call& call = calls_.at(stream);
  if (call.replied) return Evict(stream, out);
  refusals_.Refuse(stream, why, call.input_over);
  Forget(stream);
  outcomes_.End(stream, why.code());
  http2::AppendReset(stream, http2::ErrorCode::kEnhanceYourCalm, out);
}

void CallScreen::Close(absl::StatusCode why) {
  // A call whose header was never read in full.
  if (std::exchange(block_frames_, 0) > 0)
    outcomes_.Begin(block_header_.stream, {}, frame_started_);
  outcomes_.EndAll(why);
  while (!calls_.empty()) Forget(calls_.begin()->first);
  DropBlock();
}

// gRPC then fails the call if its message is not whole, and tells the caller.
void CallScreen::EndInput(uint32_t stream, std::string& out) {
  if (std::exchange(calls_.at(stream).input_over, true)) return;
  http2::AppendHeader({.type = FrameType::kData, .flags = http2::kEndStream, .stream = stream},
                      out);
}

// A gateway's connection carries many clients' calls, and must not be closed for one of them.
absl::Status CallScreen::Charge(size_t units, Time now) {
  if (trusted_ || traffic_.Spend(units, now)) return absl::OkStatus();
  return ResourceExhausted("too much was sent without credentials");
}

absl::Status CallScreen::Tick(Time now, std::string& out) {
  load_.Fade();
  const bool unfinished = !caller_frames_.between_frames() || block_frames_ > 0;
  if (unfinished && now - frame_started_ > rules_.timeout) {
    return absl::DeadlineExceededError("a frame was left unfinished");
  }
  if (!trusted_) return CheckStranger(now);
  for (const auto& [stream, call] : calls_) {
    const bool may_go_on = call.verdict.kind == Kind::kTrusted && call.verdict.endless;
    if (!may_go_on && now - call.started > rules_.timeout) EndInput(stream, out);
  }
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

void CallScreen::FromServer(std::string_view bytes, std::string& out) {
  while (const auto piece = server_frames_.Next(bytes)) {
    const FrameHeader& header = piece->header;
    if (piece->first) {
      http2::AppendHeader(header, out);
      NoteServerFrame(header);
    }
    out += piece->payload;
    outcomes_.FromServer(*piece);
    TellRefusals(out);
  }
}

void CallScreen::NoteServerFrame(const FrameHeader& header) {
  server_at_rest_ = !IsPartOfBlock(header) || header.Has(http2::kEndHeaders);
  if (IsPingOrSettings(header) && header.Has(http2::kAck)) --owed_acks_;
  const bool headers = header.type == FrameType::kHeaders;
  if (header.type == FrameType::kReset || (headers && header.Has(http2::kEndStream))) {
    Forget(header.stream);
  } else if (headers && IsOpen(header.stream)) {
    calls_.at(header.stream).replied = true;
  }
}

void CallScreen::TellRefusals(std::string& out) {
  if (can_interrupt_server()) refusals_.Tell(out);
}

void CallScreen::TellError(const absl::Status& error, std::string& out) const {
  if (!can_interrupt_server()) return;
  http2::ErrorCode code = http2::ErrorCode::kProtocol;
  if (absl::IsDeadlineExceeded(error)) code = http2::ErrorCode::kNone;
  if (absl::IsResourceExhausted(error)) code = http2::ErrorCode::kEnhanceYourCalm;
  // Without a status of its own, the call at fault would be tried again.
  const uint32_t at_fault = block_frames_ > 0 ? block_header_.stream : 0;
  if (at_fault != 0) http2::AppendReset(at_fault, code, out);
  http2::AppendGoAway(std::max(last_stream_, at_fault), code, Message(error), out);
}

}  // namespace conclave::net
