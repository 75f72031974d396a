// Gemma 4's notation for arguments. It is JSON with bare keys, and with strings that stand between
// two of a token and have no escapes: {city:<|"|>Oslo<|"|>,days:[1,2]}.
#pragma once

#include <string>
#include <string_view>

#include "base/json.h"
#include "text/parsers/json_stream.h"

namespace conclave::text {

inline constexpr std::string_view kGemmaQuote = "<|\"|>";

// Any other key must be written as a string.
bool CanBeBareKey(std::string_view key);

void WriteGemmaValue(const OrderedJson& value, std::string& out);

// Translates one value for a JsonStream, as it arrives. JSON's own strings and keys pass too.
class GemmaTranslator {
 public:
  // As JsonStream::Read. It leaves text that it cannot judge yet, unless that is all there is and
  // so has `ended`.
  void Read(std::string_view& text, bool ended, JsonStream& stream, std::string& json);

 private:
  // Returns false if it needs more text.
  bool TakeUnquoted(std::string_view& text, bool ended, JsonStream& stream, std::string& json);

  bool in_quotes_ = false;
  bool follows_separator_ = false;
};

}  // namespace conclave::text
