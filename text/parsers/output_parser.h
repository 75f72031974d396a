// Splits a chat reply into reasoning, content and tool calls, as its text arrives.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "text/parsers/output_format.h"
#include "text/parsers/tool_set.h"

namespace conclave::text {

class ReplyReader;

struct CallPiece {
  int index = 0;     // counts the reply's calls
  std::string name;  // empty in all but a call's first piece
  std::string arguments;

  bool operator==(const CallPiece&) const = default;
};

// A reply, or a stretch of one. It has at most one piece of each call.
struct ParsedOutput {
  std::string reasoning;
  std::string content;
  std::vector<CallPiece> calls;

  bool operator==(const ParsedOutput&) const = default;
};

// The joined output does not depend on how the text was split, and takes time in proportion to it.
// A whole call's arguments join to a JSON object. Those of a call that is cut off or goes wrong
// join to the start of one, which is never closed: an agent would run half a command. Text that
// cannot be read as a call becomes content. If every piece of text is whole characters, so is every
// piece of output.
class OutputParser {
 public:
  struct Options {
    ReplyStart start = ReplyStart::kContent;
    CallDialect dialect = CallDialect::kHermes;
    std::shared_ptr<const ToolSet> tools;  // if null, calls are not looked for
    bool parallel_calls = true;            // if false, calls after the first are left out
    // A grammar holds what follows the reasoning to ForcedCallTag, or else to a JSON answer. So no
    // tag is missing, and no call follows content.
    bool follows_grammar = false;
    // The prompt ends with the reasoning's closing marker, so the reply's first blank lines go.
    bool follows_marker = false;
    // White space at the end of content is given at once, and so stays even before a call.
    bool keeps_trailing_space = false;
    ReasoningMarkers reasoning;
  };

  explicit OutputParser(const Options& options);
  OutputParser(OutputParser&&) noexcept;
  OutputParser& operator=(OutputParser&&) noexcept;
  ~OutputParser();

  // Both append what is now certain to `output`. Finish gives up all that was held back, and must
  // be the last call.
  void Push(std::string_view text, ParsedOutput& output);
  void Finish(ParsedOutput& output);

  // How many calls have begun.
  int call_count() const;
  // Whether a call has ended with its arguments open.
  bool has_broken_call() const;
  // Whether the text so far ends inside the reasoning.
  bool in_reasoning() const;

 private:
  std::unique_ptr<ReplyReader> reader_;
};

}  // namespace conclave::text
