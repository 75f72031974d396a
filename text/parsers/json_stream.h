// Passes one JSON value through as it arrives.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace conclave::text {

// Appends `text` as the inside of a JSON string.
void AppendJsonEscaped(std::string_view text, std::string& json);

// Strict JSON passes unchanged, but for half a surrogate pair, which becomes U+FFFD. What models
// write in its place is mended: Python's literals and quotes, trailing commas, and in strings raw
// control characters and stray backslashes.
class JsonStream {
 public:
  // Takes bytes from the front of `text` until the value ends or a byte does not fit. A key is held
  // back until its value begins, and a number or a literal until it ends.
  void Read(std::string_view& text, std::string& json);
  // Gives up what was held back. Nothing is closed, so a value that is not whole stays invalid.
  void End(std::string& json);

  bool wants_more() const { return state_ != State::kComplete && state_ != State::kMalformed; }
  bool wants_key() const { return state_ == State::kBeforeKey; }
  bool in_string() const { return state_ == State::kString || state_ == State::kEscape; }
  // After End: whether the text held the whole value.
  bool complete() const { return state_ == State::kComplete; }

 private:
  enum class State : uint8_t {
    kBeforeValue,
    kBeforeKey,
    kBeforeColon,
    kAfterValue,
    kString,
    kEscape,
    kScalar,
    kComplete,
    kMalformed,
  };

  // These return false to leave the byte for the next state.
  bool Take(char byte, std::string& json);
  bool TakePunctuation(char byte, std::string& json);
  bool BeginValue(char byte, std::string& json);
  bool TakeInEscape(char byte, std::string& json);
  void TakeInString(char byte, std::string& json);

  void EndCodeUnit(std::string& json);
  void EndScalar(std::string& json);
  void EndValue() { state_ = closers_.empty() ? State::kComplete : State::kAfterValue; }
  void Release(std::string_view text, std::string& json);
  // Where the next character of the open string goes.
  std::string& StringEnd(std::string& json);

  State state_ = State::kBeforeValue;
  std::string closers_;         // of the open arrays and objects, outermost first
  std::string held_;            // white space, a comma, a key and a colon, or some of these
  std::string token_;           // an unfinished escape, number or literal
  std::string high_surrogate_;  // an escape that waits for its other half
  char quote_ = '"';
  bool in_key_ = false;
};

}  // namespace conclave::text
