// Reads JSON where it lies. A tree takes up to 60 times the memory of its text, and even a parser
// that builds none copies each token, so neither will do for the body of a request.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/status/statusor.h>

namespace conclave {

// A value in a well-formed text, which must outlive it.
class JsonText {
 public:
  // The items of an array. For an object, a key and its value in turn.
  class Children {
   public:
    std::optional<JsonText> Next();

   private:
    friend class JsonText;
    explicit Children(std::string_view inside) : rest_(inside) {}

    std::string_view rest_;
  };

  // Takes what ParseOrderedJson takes, and allocates next to nothing. The error gives the line and
  // column.
  static absl::StatusOr<JsonText> Check(std::string_view text);

  JsonText() = default;  // null

  bool is_null() const { return text_.front() == 'n'; }
  bool is_boolean() const { return text_.front() == 't' || text_.front() == 'f'; }
  bool is_number() const { return text_.front() == '-' || (text_[0] >= '0' && text_[0] <= '9'); }
  bool is_string() const { return text_.front() == '"'; }
  bool is_array() const { return text_.front() == '['; }
  bool is_object() const { return text_.front() == '{'; }
  // Such as "array".
  std::string_view type_name() const;

  // As it is written.
  std::string_view text() const { return text_; }
  // These need a value of their type.
  std::string String() const;
  double Number() const;
  Children children() const { return Children(text_.substr(1, text_.size() - 2)); }
  size_t CountChildren() const;
  // As a tree of it would be printed, but that a repeated key stays.
  std::string Compact() const;

 private:
  explicit JsonText(std::string_view text) : text_(text) {}

  std::string_view text_ = "null";
};

// The rest take any text, well formed or not.

// The limits of json.h. Those on keys hold only for an `ordered` tree.
absl::Status CheckJsonLimits(std::string_view text, bool ordered);
// How many values a tree of it would have, at all depths.
size_t CountJsonValues(std::string_view text);
// The index of the quote that closes the string opened at `opening`, or the text's size.
size_t EndOfJsonString(std::string_view text, size_t opening);

}  // namespace conclave
