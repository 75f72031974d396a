#include "text/parsers/json_stream.h"

#include <cctype>
#include <utility>

#include <fmt/core.h>

#include "base/json.h"
#include "base/json_scan.h"
#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

// Leaves room for the request that sends the arguments back.
constexpr size_t kMaxDepth = kMaxJsonDepth / 2;

bool IsAmong(std::string_view bytes, char byte) {
  return bytes.find(byte) != std::string_view::npos;
}

bool IsQuote(char byte) { return byte == '"' || byte == '\''; }

bool IsScalarByte(char byte) {
  return std::isalnum(static_cast<unsigned char>(byte)) != 0 || IsAmong("+-.", byte);
}

std::string_view FromPython(std::string_view scalar) {
  if (scalar == "True") return "true";
  if (scalar == "False") return "false";
  return scalar == "None" ? "null" : scalar;
}

}  // namespace

void AppendJsonEscaped(std::string_view text, std::string& json) {
  constexpr std::string_view kEscaped = "\"\\\n\r\t";
  constexpr std::string_view kLetters = "\"\\nrt";
  for (const char byte : text) {
    if (const size_t index = kEscaped.find(byte); index != std::string_view::npos) {
      json += {'\\', kLetters[index]};
    } else if (static_cast<unsigned char>(byte) < 0x20) {
      json += fmt::format("\\u{:04x}", static_cast<unsigned char>(byte));
    } else {
      json += byte;
    }
  }
}

void JsonStream::Read(std::string_view& text, std::string& json) {
  while (!text.empty() && wants_more()) {
    if (Take(text.front(), json)) text.remove_prefix(1);
  }
}

void JsonStream::End(std::string& json) {
  if (state_ == State::kScalar) EndScalar(json);
  json.append(held_).append(high_surrogate_).append(token_);
}

bool JsonStream::Take(char byte, std::string& json) {
  if (state_ == State::kString) {
    TakeInString(byte, json);
  } else if (state_ == State::kEscape) {
    return TakeInEscape(byte, json);
  } else if (state_ == State::kScalar) {
    if (!IsScalarByte(byte)) {
      EndScalar(json);
      return false;
    }
    token_ += byte;
  } else if (IsAmong(kSpaces, byte)) {
    held_ += byte;
  } else if (!TakePunctuation(byte, json)) {
    state_ = State::kMalformed;
    return false;
  }
  return true;
}

bool JsonStream::TakePunctuation(char byte, std::string& json) {
  const bool key_lacks_value =
      state_ == State::kBeforeColon || (state_ == State::kBeforeValue && byte == '}');
  if (closers_.ends_with(byte) && !key_lacks_value) {
    std::erase(held_, ',');
    Release({&byte, 1}, json);
    closers_.pop_back();
    EndValue();
  } else if (state_ == State::kAfterValue && byte == ',') {
    held_ += byte;
    state_ = closers_.back() == '}' ? State::kBeforeKey : State::kBeforeValue;
  } else if (state_ == State::kBeforeKey && IsQuote(byte)) {
    held_ += '"';
    quote_ = byte;
    in_key_ = true;
    state_ = State::kString;
  } else if (state_ == State::kBeforeColon && byte == ':') {
    held_ += byte;
    state_ = State::kBeforeValue;
  } else {
    return state_ == State::kBeforeValue && BeginValue(byte, json);
  }
  return true;
}

bool JsonStream::BeginValue(char byte, std::string& json) {
  if (IsQuote(byte)) {
    Release("\"", json);
    quote_ = byte;
    in_key_ = false;
    state_ = State::kString;
  } else if ((byte == '{' || byte == '[') && closers_.size() < kMaxDepth) {
    Release({&byte, 1}, json);
    closers_ += byte == '{' ? '}' : ']';
    state_ = byte == '{' ? State::kBeforeKey : State::kBeforeValue;
  } else if (IsScalarByte(byte)) {
    token_ = byte;
    state_ = State::kScalar;
  } else {
    return false;
  }
  return true;
}

void JsonStream::TakeInString(char byte, std::string& json) {
  if (byte == '\\') {
    token_ = byte;
    state_ = State::kEscape;
  } else if (byte != quote_) {
    AppendJsonEscaped({&byte, 1}, StringEnd(json));
  } else {
    StringEnd(json) += '"';
    if (in_key_) {
      state_ = State::kBeforeColon;
    } else {
      EndValue();
    }
  }
}

bool JsonStream::TakeInEscape(char byte, std::string& json) {
  const bool is_first = token_.size() == 1;
  if (is_first ? IsAmong("ux", byte) : std::isxdigit(static_cast<unsigned char>(byte)) != 0) {
    token_ += byte;
    if (token_.size() == (token_[1] == 'u' ? 6 : 4)) EndCodeUnit(json);
    return true;
  }
  state_ = State::kString;
  const std::string escape = std::exchange(token_, {});
  if (!is_first || !IsAmong("'\"\\/bfnrt", byte)) {
    AppendJsonEscaped(escape, StringEnd(json));
    return false;
  }
  StringEnd(json) += byte == '\'' ? "'" : escape + byte;
  return true;
}

void JsonStream::EndCodeUnit(std::string& json) {
  const std::string digits = std::exchange(token_, {}).substr(2);
  const std::string escape = (digits.size() == 2 ? "\\u00" : "\\u") + digits;
  const int range = std::stoi(digits, nullptr, 16) & 0xFC00;
  state_ = State::kString;
  if (range == 0xDC00) {
    const std::string high = std::exchange(high_surrogate_, {});
    StringEnd(json) += high.empty() ? "\\ufffd" : high + escape;
  } else {
    std::string& end = StringEnd(json);
    (range == 0xD800 ? high_surrogate_ : end) += escape;
  }
}

void JsonStream::EndScalar(std::string& json) {
  const std::string_view scalar = FromPython(token_);
  if (!ScanJson(scalar, [](const JsonEvent&) { return absl::OkStatus(); }).ok()) {
    state_ = State::kMalformed;
    return;
  }
  Release(scalar, json);
  token_.clear();
  EndValue();
}

void JsonStream::Release(std::string_view text, std::string& json) {
  json.append(held_).append(text);
  held_.clear();
}

std::string& JsonStream::StringEnd(std::string& json) {
  std::string& end = in_key_ ? held_ : json;
  if (!high_surrogate_.empty()) end += "\\ufffd";
  high_surrogate_.clear();
  return end;
}

}  // namespace conclave::text
