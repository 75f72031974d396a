#include "text/parsers/gemma_values.h"

#include <utility>

#include <nlohmann/json.hpp>

#include "text/parsers/lookahead.h"

namespace conclave::text {
namespace {

constexpr std::string_view kBareKeyStops = ":,{}[]\n";
// A key with this in it would hide a marker.
constexpr std::string_view kMarkerStart = "<|";

// Returns whether the stream took all of it.
bool Feed(std::string_view text, JsonStream& stream, std::string& json) {
  stream.Read(text, json);
  return text.empty();
}

void FeedEscaped(std::string_view text, JsonStream& stream, std::string& json) {
  std::string escaped;
  AppendJsonEscaped(text, escaped);
  Feed(escaped, stream, json);
}

bool MayStartBareKey(char byte) {
  return byte != '"' && byte != '\'' && kSpaces.find(byte) == std::string_view::npos &&
         kBareKeyStops.find(byte) == std::string_view::npos;
}

}  // namespace

bool CanBeBareKey(std::string_view key) {
  return !key.empty() && key.size() < Lookahead::kMaxWordBytes && MayStartBareKey(key.front()) &&
         TrimSpaces(key) == key && key.find_first_of(kBareKeyStops) == std::string_view::npos &&
         key.find(kMarkerStart) == std::string_view::npos;
}

void WriteGemmaValue(const OrderedJson& value, std::string& out) {
  if (value.is_string()) {
    out.append(kGemmaQuote).append(value.get_ref<const std::string&>()).append(kGemmaQuote);
    return;
  }
  if (!value.is_structured()) {
    out += value.dump();
    return;
  }
  out += value.is_object() ? '{' : '[';
  std::string_view separator;
  for (const auto& member : value.items()) {
    out += std::exchange(separator, ",");
    if (value.is_object()) {
      const std::string_view quote = CanBeBareKey(member.key()) ? "" : kGemmaQuote;
      out.append(quote).append(member.key()).append(quote).append(":");
    }
    WriteGemmaValue(member.value(), out);
  }
  out += value.is_object() ? '}' : ']';
}

void GemmaTranslator::Read(std::string_view& text, bool ended, JsonStream& stream,
                           std::string& json) {
  while (!text.empty() && stream.wants_more()) {
    if (stream.in_string() && !in_quotes_) {
      Feed(text.substr(0, 1), stream, json);
      text.remove_prefix(1);
      continue;
    }
    const Lookahead quote = Lookahead(text).ThenExactly(kGemmaQuote);
    if (quote.ran_out() && !ended) return;
    if (quote.matched()) {
      if (Feed("\"", stream, json)) text = quote.rest();
      in_quotes_ = !in_quotes_;
      follows_separator_ = false;
    } else if (in_quotes_) {
      const std::string_view plain = text.substr(0, text.find('<', 1));
      FeedEscaped(plain, stream, json);
      text.remove_prefix(plain.size());
    } else if (!TakeUnquoted(text, ended, stream, json)) {
      return;
    }
  }
}

bool GemmaTranslator::TakeUnquoted(std::string_view& text, bool ended, JsonStream& stream,
                                   std::string& json) {
  const char byte = text.front();
  if (stream.wants_key() && MayStartBareKey(byte)) {
    std::string_view key;
    const Lookahead named = Lookahead(text).ThenWord(kBareKeyStops, key);
    const Lookahead colon = named.ThenSpaces().Then(":");
    if (colon.ran_out() && !ended) return false;
    if (colon.matched() && key.find(kMarkerStart) == std::string_view::npos) {
      Feed("\"", stream, json);
      FeedEscaped(TrimSpaces(key), stream, json);
      Feed("\"", stream, json);
      text = colon.rest();
      Feed(": ", stream, json);
      follows_separator_ = true;
      return true;
    }
  }
  // The JSON is spaced as other dialects' is, whatever the model wrote after a separator.
  const bool is_spare = follows_separator_ && kSpaces.find(byte) != std::string_view::npos;
  if (!is_spare && !Feed({&byte, 1}, stream, json)) return true;
  text.remove_prefix(1);
  if (is_spare) return true;
  follows_separator_ = byte == ',' || byte == ':';
  if (follows_separator_) Feed(" ", stream, json);
  return true;
}

}  // namespace conclave::text
