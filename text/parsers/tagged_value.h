// Turns the bare text between a parameter's tags into a JSON value.
#pragma once

#include <string>
#include <string_view>

#include "text/parsers/tool_set.h"

namespace conclave::text {

// A string streams. Any other value is held until its end, so that it can still become a string,
// with all of its text, if it turns out to be malformed.
class TaggedValue {
 public:
  explicit TaggedValue(ValueTypes types) : types_(types) {}

  void Append(std::string_view text, std::string& json);
  // Either is the last call. A value that is cut stays an open string.
  void End(std::string& json);
  void Cut(std::string& json);

 private:
  bool MustBeString() const;

  ValueTypes types_;
  bool streams_ = false;
  std::string held_;
};

}  // namespace conclave::text
