// What the readers behind OutputParser share.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "text/parsers/json_stream.h"
#include "text/parsers/lookahead.h"
#include "text/parsers/output_parser.h"

namespace conclave::text {

// Reasoning or content, less the white space that only sets it apart from a marker.
class Prose {
 public:
  // `holds_end` keeps white space back until text follows it.
  explicit Prose(bool holds_end) : holds_end_(holds_end) {}

  // Blank lines are dropped if no text has come yet. The first line keeps its indentation.
  void FollowMarker() { drops_blank_lines_ = !has_text_; }

  // Keeps white space back until the next text, in any case.
  void FollowCall() {
    FollowMarker();
    follows_call_ = true;
  }

  void Append(std::string_view text, std::string& output) {
    const size_t end = text.find_last_not_of(kSpaces) + 1;
    if (end > 0) {
      held_ += text.substr(0, end);
      if (std::exchange(drops_blank_lines_, false)) {
        held_.erase(0, held_.rfind('\n', held_.find_first_not_of(kSpaces)) + 1);
      }
      has_text_ = true;
      follows_call_ = false;
      Flush(output);
    }
    held_ += text.substr(end);
    if (!holds_end_ && !follows_call_) Flush(output);
  }

  bool has_text() const { return has_text_; }

  void Flush(std::string& output) {
    if (drops_blank_lines_) return;
    output += held_;
    held_.clear();
  }

 private:
  bool holds_end_;
  bool drops_blank_lines_ = false;
  bool has_text_ = false;
  bool follows_call_ = false;
  std::string held_;
};

// A machine of states, each of which takes from the front of `text_`.
class ReplyReader {
 public:
  virtual ~ReplyReader() = default;

  // `ended` is true in the last call.
  void Read(std::string_view text, bool ended, ParsedOutput& output);

  int call_count() const { return keeps_call() ? calls_seen_ : 1; }
  bool has_broken_call() const { return has_broken_call_; }
  virtual bool in_reasoning() const = 0;

 protected:
  ReplyReader(OutputParser::Options options, bool holds_end_of_content)
      : options_(std::move(options)), content_(holds_end_of_content) {}

  // Runs the current state. Returns false when that needs more text.
  virtual bool Step() = 0;

  bool Waits(const Lookahead& match) const { return match.ran_out() && !ended_; }
  // Takes at least a byte, and stops before the next of `starts`, where a marker could begin.
  std::string_view TakePlainText(std::string_view starts = "<");

  void BeginCall(std::string_view name);
  void AddArguments(std::string_view json);
  // Adds `json`, which `stream` has just given, and returns whether it can go no further. The last
  // brace is left out, until what follows it shows that it was meant to be the last.
  bool EndsArguments(JsonStream& stream, std::string& json);
  // For a call whose arguments stay open.
  void BreakCall() { has_broken_call_ |= keeps_call(); }

  const OutputParser::Options options_;
  Prose reasoning_{/*holds_end=*/true};
  Prose content_;

  // For the length of one read.
  std::string_view text_;
  bool ended_ = false;
  ParsedOutput* output_ = nullptr;

 private:
  bool keeps_call() const { return options_.parallel_calls || calls_seen_ <= 1; }

  std::string undecided_;  // between reads, at most what a Lookahead can span
  int calls_seen_ = 0;
  bool has_broken_call_ = false;
};

}  // namespace conclave::text
