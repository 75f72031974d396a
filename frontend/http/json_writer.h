// Writes JSON straight into a string. A tree for each streamed token would cost several times more.
#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

namespace conclave::frontend {

// It places the commas. The caller must pair keys with values, and close what it opens.
class JsonWriter {
 public:
  JsonWriter() { text_.reserve(kUsualBytes); }

  JsonWriter& BeginObject() { return Literal("{"); }
  JsonWriter& EndObject() { return Close('}'); }
  JsonWriter& BeginList() { return Literal("["); }
  JsonWriter& EndList() { return Close(']'); }
  JsonWriter& Key(std::string_view name) { return Value(name).Close(':'); }

  // Bytes that are not UTF-8 become U+FFFD.
  JsonWriter& Value(std::string_view text);
  JsonWriter& Value(const char* text) { return Value(std::string_view(text)); }
  JsonWriter& Value(std::nullptr_t) { return Literal("null"); }
  JsonWriter& Value(bool flag) { return Literal(flag ? "true" : "false"); }
  // One that is not finite becomes null.
  JsonWriter& Value(double number);
  JsonWriter& Value(std::integral auto number) { return Integer(static_cast<int64_t>(number)); }
  // `text` is JSON already.
  JsonWriter& Literal(std::string_view text);

  JsonWriter& Field(std::string_view name, const auto& value) { return Key(name).Value(value); }
  JsonWriter& List(const std::ranges::range auto& values) {
    BeginList();
    for (const auto& value : values) Value(value);
    return EndList();
  }

  std::string Take() { return std::move(text_); }

 private:
  static constexpr size_t kUsualBytes = 384;

  JsonWriter& Integer(int64_t number);
  JsonWriter& Close(char mark) {
    text_ += mark;
    return *this;
  }

  std::string text_;
};

}  // namespace conclave::frontend
