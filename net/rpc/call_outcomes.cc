#include "net/rpc/call_outcomes.h"

#include <array>
#include <charconv>
#include <utility>

namespace conclave::net {
namespace {

using absl::StatusCode;
using http2::FrameType;

// A caller rounds its timeout up, by as much as 3%, and its header may have been held up.
constexpr double kShareOfTimeout = 0.95;
constexpr std::chrono::milliseconds kHeaderDelay{20};
// A timeout can be more than the clock holds.
constexpr std::chrono::hours kEndless{24 * 365};

std::optional<int> NumberIn(std::string_view digits) {
  int number = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), number);
  if (error != std::errc() || end != digits.end() || number < 0) return std::nullopt;
  return number;
}

// `timeout` is a number and the letter of a unit, or else there is no deadline.
CallOutcomes::Time NearlyDue(std::string_view timeout, CallOutcomes::Time now) {
  constexpr std::string_view kUnits = "HMSmun";
  constexpr std::array kSeconds = {3600.0, 60.0, 1.0, 1e-3, 1e-6, 1e-9};
  if (timeout.empty()) return now + kEndless;
  const size_t unit = kUnits.find(timeout.back());
  const std::optional<int> count = NumberIn(timeout.substr(0, timeout.size() - 1));
  if (unit == std::string_view::npos || !count) return now + kEndless;
  const std::chrono::duration<double> time(*count * kSeconds[unit] * kShareOfTimeout);
  if (time > kEndless) return now + kEndless;
  return now + std::chrono::duration_cast<std::chrono::nanoseconds>(time) - kHeaderDelay;
}

// What gRPC's clients make of a reset.
StatusCode CodeOfReset(std::string_view payload) {
  switch (payload.empty() ? 0 : payload.back()) {
    case 7:  // REFUSED_STREAM
      return StatusCode::kUnavailable;
    case 8:  // CANCEL
      return StatusCode::kCancelled;
    case 11:  // ENHANCE_YOUR_CALM
      return StatusCode::kResourceExhausted;
    default:
      return StatusCode::kInternal;
  }
}

StatusCode CodeOfTrailers(const http2::Fields& fields) {
  const std::optional<int> code = NumberIn(http2::ValueOf(fields, "grpc-status"));
  const bool known = code && *code <= static_cast<int>(StatusCode::kUnauthenticated);
  return known ? static_cast<StatusCode>(*code) : StatusCode::kUnknown;
}

}  // namespace

void CallOutcomes::Begin(uint32_t stream, const http2::Fields& fields, Time now) {
  CallWatcher watcher = rules_.watch ? rules_.watch(http2::ValueOf(fields, ":path")) : nullptr;
  if (!watcher) return;
  calls_.emplace(stream,
                 Call{std::move(watcher), NearlyDue(http2::ValueOf(fields, "grpc-timeout"), now)});
}

void CallOutcomes::End(uint32_t stream, StatusCode code) {
  if (const auto entry = calls_.extract(stream)) entry.mapped().watcher(code);
}

void CallOutcomes::EndAll(StatusCode code) {
  while (!calls_.empty()) End(calls_.begin()->first, code);
}

void CallOutcomes::OnCallerLeft(uint32_t stream, Time now) {
  const auto found = calls_.find(stream);
  if (found == calls_.end()) return;
  End(stream,
      now >= found->second.nearly_due ? StatusCode::kDeadlineExceeded : StatusCode::kCancelled);
}

// gRPC pads no frame, and gives none a priority.
void CallOutcomes::FromServer(const http2::FrameSplitter::Piece& piece) {
  const http2::FrameHeader& header = piece.header;
  const bool reset = header.type == FrameType::kReset;
  const bool begins_block = header.type == FrameType::kHeaders;
  if (!rules_.watch || !(reset || begins_block || header.type == FrameType::kContinuation)) return;
  if (begins_block) block_ends_stream_ = header.Has(http2::kEndStream);
  payload_ += piece.payload;
  if (!piece.last || !(reset || header.Has(http2::kEndHeaders))) return;
  const std::string payload = std::exchange(payload_, {});
  reset ? End(header.stream, CodeOfReset(payload)) : OnServerHeader(header.stream, payload);
}

// Every block is decoded, since later ones refer to the table that it adds to.
void CallOutcomes::OnServerHeader(uint32_t stream, std::string_view block) {
  absl::StatusOr<http2::Fields> fields = absl::UnknownError("");
  if (decoder_) fields = decoder_->Decode(block, SIZE_MAX);
  if (!fields.ok()) decoder_.reset();
  if (block_ends_stream_) End(stream, fields.ok() ? CodeOfTrailers(*fields) : StatusCode::kUnknown);
}

}  // namespace conclave::net
