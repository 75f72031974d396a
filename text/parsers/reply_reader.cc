#include "text/parsers/reply_reader.h"

#include <vector>

namespace conclave::text {

void ReplyReader::Read(std::string_view text, bool ended, ParsedOutput& output) {
  text_ = undecided_ += text;
  ended_ = ended;
  output_ = &output;
  while (Step()) {
  }
  undecided_.erase(0, undecided_.size() - text_.size());
  if (ended && calls_seen_ == 0) content_.Flush(output.content);
}

std::string_view ReplyReader::TakePlainText(std::string_view starts) {
  const std::string_view plain = text_.substr(0, text_.find_first_of(starts, 1));
  text_.remove_prefix(plain.size());
  return plain;
}

void ReplyReader::BeginCall(std::string_view name) {
  content_.FollowCall();
  ++calls_seen_;
  if (keeps_call()) output_->calls.push_back({calls_seen_ - 1, std::string(name)});
}

void ReplyReader::AddArguments(std::string_view json) {
  if (json.empty() || !keeps_call()) return;
  std::vector<CallPiece>& calls = output_->calls;
  if (calls.empty() || calls.back().index != calls_seen_ - 1) calls.push_back({calls_seen_ - 1});
  calls.back().arguments += json;
}

bool ReplyReader::EndsArguments(JsonStream& stream, std::string& json) {
  const bool ends = ended_ || !stream.wants_more();
  if (ends) stream.End(json);
  if (stream.complete()) json.pop_back();
  AddArguments(json);
  return ends;
}

}  // namespace conclave::text
